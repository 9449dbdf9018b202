"""Defines the study keys of regimes: the training data, and the stages in which it is used."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from synthtrial.study.fields import Count, Fractions, Model, NestedKeyError, Positive, Reference, Seed, UniqueList

Backbone = Annotated[Literal["backbone"], BeforeValidator(lambda value: "backbone" if value is True else value)]


class BudgetSettings(Model):
    """Holds the training duration, in epochs or in optimizer steps."""

    epochs: Count | None = None
    """The number of passes over the training set. Give either this or `steps`."""
    steps: Count | None = None
    """The number of optimizer steps, each on one full batch. Give either this or `epochs`."""

    @model_validator(mode="after")
    def _validate_budget(self) -> Self:
        if self.epochs and self.steps:
            raise NestedKeyError({("steps",): "give epochs or steps, not both"})
        return self


class Stage(BudgetSettings):
    """A stage is one phase of training. It starts from the last checkpoint of the previous stage."""

    train: UniqueList[Reference] = []
    """The datasets to concatenate. Each is sampled in proportion to its size."""
    mix: Fractions[Reference] | None = None
    """The sampling weight of each dataset, instead of `train`. The weights sum to 1."""
    lr_scale: Positive = 1.0
    """The factor by which the detector's learning rate is multiplied in this stage."""
    freeze: Backbone | Literal[False] | None = None
    """The layers to freeze in this stage: `backbone`, or `false` for none."""

    @model_validator(mode="before")
    @classmethod
    def _derive_train_from_mix(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if bool(value.get("train")) == bool(value.get("mix")):
            raise ValueError("give either train or mix")
        if isinstance(value.get("mix"), dict):
            return value | {"train": list(value["mix"])}
        return value

    @property
    def is_plain(self) -> bool:
        """Whether the stage sets only its training data."""
        return not self.model_dump(exclude={"train", "mix"}, exclude_defaults=True)


class Regime(Model):
    """A regime is one configuration of training data. Give one of `train`, `mix` and `stages`."""

    train: UniqueList[Reference] | None = None
    """The datasets to concatenate. Each is sampled in proportion to its size."""
    mix: Fractions[Reference] | None = None
    """The sampling weight of each dataset, instead of `train`. The weights sum to 1."""
    stages: Annotated[list[Stage], Field(min_length=1)] | None = None
    """The training stages in order, such as pretraining and fine-tuning. Each starts from the previous weights."""
    seeds: UniqueList[Seed] | None = None
    """The subset of the study's seeds to run. Default: all."""
    detectors: UniqueList[str] | None = None
    """The subset of the study's detectors to run. Default: all."""

    @model_validator(mode="after")
    def _validate_exclusive_keys(self) -> Self:
        keys = [key for key in ("train", "mix", "stages") if getattr(self, key)]
        if len(keys) > 1:
            raise NestedKeyError({(keys[1],): f"give {keys[0]} or {keys[1]}, not both"})
        return self

    @property
    def all_stages(self) -> list[Stage]:
        """The regime's stages, whichever key declares them. The list is empty if there is no training data."""
        if self.mix:
            return [Stage(mix=self.mix)]
        if self.stages:
            return self.stages
        return [Stage(train=self.train)] if self.train else []
