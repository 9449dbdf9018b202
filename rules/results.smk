SCORING_THREADS = 1 if CONTEXT.is_small and INVOCATION.is_cluster else 4  # A login node is shared.
EDGE_TABLES = ["edge"] if DESIGN.edge else []


rule score_runs:
    localrule: CONTEXT.is_small
    input:
        CONTROLLER.trigger_if_stale(manifests.SCORE),
        rules.plan.output.manifest,
        lambda wildcards: STORE.list_pending_tokens(checkpoints.plan),
        plan=RESULTS.plan,
        datasets=DATASETS,
    output:
        **RESULTS.get_table_paths(*SCORE_TABLES),
        manifest=CONTEXT.get_manifest_path(manifests.SCORE),
    log:
        CONTEXT.get_path("logs", "score_runs.log"),
    params:
        study=STUDY,
    threads: SCORING_THREADS
    resources:
        **CPU_RESOURCES,
    conda:
        ENVIRONMENT
    script:
        "../scripts/score_runs.py"


rule estimate_intervals:
    localrule: CONTEXT.is_small
    input:
        CONTROLLER.trigger_if_stale(manifests.ESTIMATE),
        rules.score_runs.output.manifest,
        datasets=DATASETS,
        **RESULTS.get_table_paths("study", "metrics", "runs", "support"),
        **RESULTS.get_table_paths("audit/roles", "audit/leaks", "audit/findings", "audit/gaps"),
    output:
        **RESULTS.get_table_paths(*ESTIMATE_TABLES),
        summary=RESULTS.summary,
        manifest=CONTEXT.get_manifest_path(manifests.ESTIMATE),
    log:
        CONTEXT.get_path("logs", "estimate_intervals.log"),
    params:
        study=STUDY,
    threads: SCORING_THREADS
    resources:
        **CPU_RESOURCES,
    conda:
        ENVIRONMENT
    script:
        "../scripts/estimate_intervals.py"


rule analyse_runs:
    localrule: CONTEXT.is_small
    input:
        CONTROLLER.trigger_if_stale(manifests.ANALYZE),
        rules.score_runs.output.manifest,
        datasets=DATASETS,
    output:
        **RESULTS.get_table_paths(*ANALYSIS_TABLES),
        manifest=CONTEXT.get_manifest_path(manifests.ANALYZE),
    log:
        CONTEXT.get_path("logs", "analyse_runs.log"),
    params:
        study=STUDY,
    threads: SCORING_THREADS
    resources:
        **CPU_RESOURCES,
    conda:
        ENVIRONMENT
    script:
        "../scripts/analyse_runs.py"


# No rule has a directory as its output, because Snakemake would delete it with any files of the user in it.
rule draw_report:
    localrule: True
    input:
        CONTROLLER.trigger_if_stale(manifests.REPORT),
        CONTROLLER.list_report_figures,
        rules.estimate_intervals.output.manifest,
        rules.analyse_runs.output.manifest,
        **RESULTS.get_table_paths(*AUDIT_TABLES, *SCORE_TABLES, *ESTIMATE_TABLES, *ANALYSIS_TABLES, *EDGE_TABLES),
    output:
        page=report(RESULTS.report, caption="captions/report.rst", category="Report"),
        manifest=CONTEXT.get_manifest_path(manifests.REPORT),
    log:
        CONTEXT.get_path("logs", "draw_report.log"),
    params:
        study=STUDY,
    threads: 4
    conda:
        ENVIRONMENT
    script:
        "../scripts/draw_report.py"


# With no inputs it builds nothing upstream, and with no outputs it always runs.
rule figures:
    localrule: True
    log:
        CONTEXT.get_path("logs", "figures.log"),
    params:
        study=STUDY,
    threads: 4
    conda:
        ENVIRONMENT
    script:
        "../scripts/redraw.py"


rule partial:
    localrule: True
    log:
        CONTEXT.get_path("logs", "partial.log"),
    params:
        study=STUDY,
    threads: 4
    conda:
        ENVIRONMENT
    script:
        "../scripts/draw_partial.py"
