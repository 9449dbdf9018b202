rule audit_datasets:
    input:
        CONTROLLER.trigger_if_stale(manifests.AUDIT),
        CONTROLLER.require_detector_check(manifests.AUDIT),
        datasets=DATASETS,
    output:
        **RESULTS.get_table_paths(*AUDIT_TABLES),
        manifest=CONTEXT.get_manifest_path(manifests.AUDIT),
    log:
        CONTEXT.get_path("logs", "audit_datasets.log"),
    params:
        study=STUDY,
    threads: 8
    resources:
        **CPU_RESOURCES,
    conda:
        ENVIRONMENT
    script:
        "../scripts/audit_datasets.py"


rule draw_audit:
    localrule: True
    input:
        CONTROLLER.trigger_if_stale(manifests.AUDIT_PAGE),
        rules.audit_datasets.output.manifest,
        **RESULTS.get_table_paths(*AUDIT_TABLES),
    output:
        page=CONTEXT.get_path("audit", "report.html"),
        manifest=CONTEXT.get_manifest_path(manifests.AUDIT_PAGE),
    log:
        CONTEXT.get_path("logs", "draw_audit.log"),
    params:
        study=STUDY,
    threads: 4
    conda:
        ENVIRONMENT
    script:
        "../scripts/draw_audit.py"


# This rule fails if a finding stops the study. It is separate, so that the audit's tables and report are kept.
rule check_audit:
    localrule: True
    input:
        CONTROLLER.trigger_if_stale(manifests.GATE),
        rules.draw_audit.output,
        findings=RESULTS.get_table_path("audit/findings"),
    output:
        manifest=CONTEXT.get_manifest_path(manifests.GATE),
    log:
        CONTEXT.get_path("logs", "check_audit.log"),
    params:
        study=STUDY,
    conda:
        ENVIRONMENT
    script:
        "../scripts/check_audit.py"
