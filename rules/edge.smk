EDGE_SEED_DIRECTORY = "seed-{seed}-fold-1" if DESIGN.folds.datasets else "seed-{seed}"
EDGE_CHECKS = CONTEXT.get_path("edge", "{detector}", "{regime}", EDGE_SEED_DIRECTORY, "checks.parquet")


rule export_run:
    input:
        CONTROLLER.trigger_if_stale(manifests.EDGE),
        rules.score_runs.output.manifest,
        datasets=DATASETS,
        plan=RESULTS.plan,
        leaks=RESULTS.get_table_path("audit/leaks"),
    output:
        checks=EDGE_CHECKS,
    log:
        CONTEXT.get_path("logs", "export_run", "{detector}", "{regime}", "seed-{seed}.log"),
    params:
        study=STUDY,
    threads: 4
    resources:
        **CPU_RESOURCES,
    conda:
        ENVIRONMENT
    script:
        "../scripts/export_for_edge.py"


rule time_exports:
    input:
        CONTROLLER.trigger_if_stale(manifests.EDGE),
        checks=lambda wildcards: [EDGE_CHECKS.format(**run._asdict()) for run in CONTROLLER.list_exported_runs()],
        plan=RESULTS.plan,
        datasets=DATASETS,
    output:
        **RESULTS.get_table_paths("edge"),
        manifest=CONTEXT.get_manifest_path(manifests.EDGE),
    log:
        CONTEXT.get_path("logs", "time_exports.log"),
    params:
        study=STUDY,
    # Locally it takes every core, so that no other job runs beside it.
    threads: lambda wildcards: DESIGN.edge.threads if INVOCATION.is_cluster else workflow.cores
    resources:
        **CPU_RESOURCES,
    conda:
        ENVIRONMENT
    script:
        "../scripts/time_edge_exports.py"


rule edge:
    input:
        rules.time_exports.output,
