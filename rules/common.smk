from synthtrial.core.results import ANALYSIS_TABLES, AUDIT_TABLES, ESTIMATE_TABLES, SCORE_TABLES
from synthtrial.datasets.hands import environment as hands
from synthtrial.study.references import DatasetReference
from synthtrial.workflow import manifests
from synthtrial.workflow.context import create_snapshot
from synthtrial.workflow.controller import Controller
from synthtrial.workflow.internals import Invocation
from synthtrial.workflow.store_jobs import StoreJobs

INVOCATION = Invocation(workflow)
STUDY = create_snapshot(INVOCATION, config)
CONTEXT = STUDY.context
CONTROLLER = Controller(CONTEXT, INVOCATION)
STORE = StoreJobs(CONTEXT, INVOCATION)
DESIGN = CONTEXT.design
RESULTS = CONTEXT.results
DATASETS = CONTEXT.list_dataset_outputs(DESIGN.datasets)
ENVIRONMENT = "../envs/synthtrial.yaml"
CPU_RESOURCES = {
    "mem_mb": lambda wildcards, attempt: 8000 * attempt,
    "runtime": lambda wildcards, attempt: 60 * attempt**2,
}


container: CONTEXT.container


onstart:
    CONTROLLER.on_start()


onsuccess:
    CONTROLLER.on_success()


onerror:
    CONTROLLER.on_error()


# `onstart` records the study. Snakemake calls it only if there is a job to run, and this rule provides one.
rule note_study:
    localrule: True
    output:
        touch(CONTEXT.get_manifest_path(manifests.ORIGIN)),
