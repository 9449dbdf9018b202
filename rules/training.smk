DOWNLOADS = [CONTEXT.get_path("weights", file) for file in CONTEXT.get_downloads()]


wildcard_constraints:
    stages="[0-9a-f+]+",


rule fetch_weights:
    localrule: True
    input:
        CONTROLLER.trigger_if_corrupt,
    output:
        weights=CONTEXT.get_path("weights", "{file}"),
    log:
        CONTEXT.get_path("logs", "fetch_weights", "{file}.log"),
    params:
        study=STUDY,
    conda:
        ENVIRONMENT
    script:
        "../scripts/fetch_weights.py"


rule check_detectors:
    localrule: True
    input:
        CONTROLLER.trigger_if_stale(manifests.CHECK),
        files=CONTROLLER.list_detector_files,
        weights=DOWNLOADS,
    output:
        manifest=CONTEXT.get_manifest_path(manifests.CHECK),
    log:
        CONTEXT.get_path("logs", "check_detectors.log"),
    params:
        study=STUDY,
        gpus=lambda wildcards: STORE.resource_policy.local_gpus,
    priority: 1
    # It mostly waits for the imports that training needs, and must not delay a job that uses all cores.
    threads: 0
    conda:
        ENVIRONMENT
    script:
        "../scripts/check_detectors.py"


checkpoint plan:
    localrule: True
    input:
        CONTROLLER.trigger_if_stale(manifests.PLAN),
        rules.audit_datasets.output.manifest,
        rules.check_detectors.output,
        datasets=DATASETS,
        weights=DOWNLOADS,
        findings=RESULTS.get_table_path("audit/findings"),
        page=CONTROLLER.require_before_planning(rules.draw_audit.output.page),
    output:
        plan=RESULTS.plan,
        manifest=CONTEXT.get_manifest_path(manifests.PLAN),
    log:
        CONTEXT.get_path("logs", "plan.log"),
    params:
        study=STUDY,
    conda:
        ENVIRONMENT
    script:
        "../scripts/plan.py"


# This rule also predicts. It writes to the run store, because Snakemake would delete an output at each restart.
rule train:
    input:
        earlier_stages=lambda wildcards: STORE.list_upstream_tokens(wildcards.stages),
        plan=RESULTS.plan,
        datasets=lambda wildcards: STORE.list_dataset_tables(wildcards.stages),
    output:
        token=touch(STORE.get_token_pattern("train")),
    log:
        CONTEXT.get_path("logs", "train", "{run}_{stages}.log"),
    params:
        study=STUDY,
        runs_per_gpu=DESIGN.runs_per_gpu,
        progress_paths=lambda wildcards: STORE.list_progress_paths(wildcards.stages),
        gpus=lambda wildcards: STORE.resource_policy.local_gpus,
    benchmark:
        CONTEXT.get_path("benchmarks", "train", "{run}_{stages}.tsv")
    priority: lambda wildcards: STORE.get_priority(wildcards.stages)
    threads: lambda wildcards: STORE.get_thread_count(wildcards.stages)
    resources:
        **STORE.get_resource_functions(training=True),
    conda:
        ENVIRONMENT
    script:
        "../scripts/train.py"


# This rule evaluates trained runs on a new test set, and existing checkpoints.
use rule train as predict with:
    output:
        token=touch(STORE.get_token_pattern("predict")),
    log:
        CONTEXT.get_path("logs", "predict", "{run}_{stages}.log"),
    benchmark:
        CONTEXT.get_path("benchmarks", "predict", "{run}_{stages}.tsv")
    resources:
        **STORE.get_resource_functions(training=False),
