from snakemake.utils import min_version

min_version("9.27")


include: "rules/common.smk"
include: "rules/datasets.smk"
include: "rules/audit.smk"
include: "rules/training.smk"
include: "rules/results.smk"
include: "rules/edge.smk"


rule all:
    default_target: not CONTEXT.is_module
    input:
        lambda wildcards: STORE.list_pending_tokens(checkpoints.plan),
        rules.draw_audit.output,
        rules.draw_report.output,


rule datasets:
    input:
        DATASETS,
        CONTROLLER.trigger_if_study_changed,


rule audit:
    input:
        rules.draw_audit.output,
        rules.check_audit.output,
        CONTROLLER.trigger_if_study_changed,


rule metrics:
    input:
        lambda wildcards: STORE.list_pending_tokens(checkpoints.plan),
        rules.draw_audit.output,
        rules.score_runs.output,
        rules.estimate_intervals.output,
        rules.analyse_runs.output,
