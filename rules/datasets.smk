rule prepare_mediapipe:
    localrule: True
    output:
        model=CONTEXT.get_path("tools", "hands", hands.MODEL_PATH),
    log:
        CONTEXT.get_path("logs", "prepare_mediapipe.log"),
    params:
        study=STUDY,
    conda:
        ENVIRONMENT
    script:
        "../scripts/prepare_mediapipe.py"


for name, spec in DESIGN.datasets.items():

    rule:
        name:
            f"{spec.get_key()}_{name}"
        localrule: not spec.heavy
        input:
            CONTROLLER.trigger_if_stale(name),
            CONTROLLER.require_detector_check(name),
            rules.prepare_mediapipe.output if spec.needs_mediapipe else [],
            data=CONTROLLER.list_dataset_paths(name),
            datasets=CONTEXT.list_dataset_outputs(DatasetReference(parent).dataset for _, parent in spec.get_references()),
        output:
            datasets=CONTEXT.list_dataset_tables(name),
            manifest=CONTEXT.get_manifest_path(name),
        log:
            CONTEXT.get_path("logs", "datasets", f"{name}.log"),
        params:
            study=STUDY,
            dataset=name,
        threads: 4 if spec.heavy else 1
        resources:
            mem_mb=lambda wildcards, attempt: 4000 * attempt,
            runtime=lambda wildcards, attempt: 60 * attempt,
        conda:
            ENVIRONMENT
        script:
            "../scripts/build_dataset.py"
