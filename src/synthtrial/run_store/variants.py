"""Keys for detectors of one study that differ only in `Trainer.variant_settings`, such as `fast_gpu`.

These settings are outside the protocol, so a stored run is reused after one of them changes. Two detectors that differ
in one must still be two runs: one of them keeps the protocol's key, and each other one gets a key with its values.
"""

from collections import defaultdict
from itertools import combinations

from synthtrial.core.files import compute_short_digest, try_read_json
from synthtrial.core.results import Results
from synthtrial.detectors.kind import Json, Trainer
from synthtrial.run_store.stages import StoredStage


class VariantKeys:
    """Assigns keys to variants, preferring those under which they are stored in `results`."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.variants: dict[str, list[Json]] = defaultdict(list)  # by the protocol's key, in the study's order

    def register_run(self, protocol_key: str, settings: Trainer) -> None:
        """Records that a run of the study has `protocol_key` and `settings`."""
        variant = _get_variant(settings)
        if variant not in self.variants[protocol_key]:
            self.variants[protocol_key].append(variant)

    def resolve_key(self, protocol_key: str, settings: Trainer) -> str:
        """Returns the key of the run with `settings`, once all runs of the study are registered."""
        variant = _get_variant(settings)
        variants = self.variants[protocol_key] or [variant]
        differing = [name for name in variant if any(other[name] != variant[name] for other in variants)]
        stored_key = self._find_stored_key(protocol_key, variant, differing)
        if stored_key:
            return stored_key
        if not differing or variant == self._select_owner(protocol_key, variants, differing, settings):
            return protocol_key
        return _make_key(protocol_key, variant, differing)

    def _find_stored_key(self, protocol_key: str, variant: Json, differing: list[str]) -> str | None:
        """Returns the key under which `variant` was stored beside a detector that the study may no longer have."""
        for count in range(len(variant), 0, -1):
            for names in combinations(variant, count):
                key = _make_key(protocol_key, variant, list(names))
                if set(differing) <= set(names) and StoredStage(self.results, key).record.exists():
                    return key
        return None

    def _select_owner(
        self, protocol_key: str, variants: list[Json], differing: list[str], settings: Trainer
    ) -> Json | None:
        """Returns the variant that keeps `protocol_key`: that of the stored run, or the one nearest to the defaults."""
        defaults = {name: type(settings).model_fields[name].default for name in differing}
        record = try_read_json(StoredStage(self.results, protocol_key).record)
        if record is None:
            return min(variants, key=lambda variant: sum(variant[name] != defaults[name] for name in differing))
        recorded = defaults | record.get("settings", {})
        # A run with `device: auto` is also a run on the device that it used.
        for values in (recorded, recorded | {"device": record.get("device")}):
            for variant in variants:
                if all(variant[name] == values[name] for name in differing):
                    return variant
        return None


def _get_variant(settings: Trainer) -> Json:
    return settings.model_dump(mode="json", include=settings.variant_settings)


def _make_key(protocol_key: str, variant: Json, names: list[str]) -> str:
    return compute_short_digest(protocol_key, {name: variant[name] for name in names})
