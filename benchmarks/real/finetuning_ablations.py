"""What the noise, the penalty, h and the search each add to the plain seen-combination softmax.

It trains on the first study of finetuning.py, at the default learning rate, without calibration.
"""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

from figures import record
from finetuning import FOLDER
from recombo.backends.cluster.workers import prepare_process
from recombo.backends.local import InProcessBackend
from recombo.core.params import load_settings
from recombo.core.progress import no_progress
from recombo.data.loading.files import load_dataset
from recombo.data.pretrained.store import FeatureStore
from recombo.data.schema import FINAL_FIT, Samples
from recombo.data.study import Study
from recombo.methods.grid import Grid
from recombo.methods.networks import FINETUNED, Finetuned
from recombo.model.calibration import softmax_of
from recombo.steps.finetune import (
    FinetuningInputs,
    candidate_searches,
    decide_finetuning,
    fit_methods,
    prepare_inputs,
    with_features,
)
from recombo.steps.trade_off import seen_unseen_area
from recombo.training.finetuning.jobs import FinetuneJob

STUDY = Study(FOLDER / "cebab-0", load_settings(FOLDER / "cebab-0/params.yaml"))
# Each model's variant, and the hyperparameters that it sets to zero.
MODELS = {
    "softmax": (False, ("alpha", "lambda")),
    "and noise": (False, ("lambda",)),
    "and the penalty": (False, ("alpha",)),
    "and both, with h": (True, ()),
}


def test_scores(fit: Finetuned, grid: Grid, unseen: Samples, seen: Samples) -> dict[str, float]:
    """The accuracy on unseen and on seen rows, and the area."""
    score, accuracies, curve = fit.scorer(grid, "cpu", "fp32"), [], []
    for rows, is_seen in ((seen, True), (unseen, False)):
        distribution = softmax_of(score(rows.inputs), grid)
        accuracies.append((distribution.most_probable() == rows.labels).all(1).mean())
        best_seen, best_hole, margins = distribution.best_seen_and_hole()
        curve += [margins, ((best_seen if is_seen else best_hole) == rows.labels).all(1)]
    shares = {"unseen": accuracies[1], "seen": accuracies[0], "area": seen_unseen_area(*curve)}
    return {key: 100 * share for key, share in shares.items()}


def ablation(name: str, inputs: FinetuningInputs) -> list[dict]:
    prepare_process(use_gpu=False)
    backend, training = InProcessBackend(STUDY), STUDY.splits.read(0, FINAL_FIT)
    has_h, zeroed = MODELS[name]
    planner = inputs.planner.with_values({f"finetune.{key}": 0.0 for key in zeroed})
    plan = planner.plan(STUDY.seed(0), len(training))
    if not has_h:
        model = replace(plan.head.model, composition=None)
        loss = replace(plan.head.loss, reconstruction_weight=0.0)
        plan = replace(plan, head=replace(plan.head, model=model, loss=loss))
    (result,) = backend.train([FinetuneJob(plan, inputs.labelled(training))], no_progress)
    encoder, fits = fit_methods(inputs, plan, result.weights, training, backend)
    unseen, seen = (
        with_features(inputs, encoder, STUDY.splits.read(0, [split]), backend)
        for split in ("test_unseen", "test_seen")
    )
    return [
        {"set": "cebab-ablations", "run": 0, "role": "ablation"}
        | {"method": f"{name}; {search}" if search.steps else name}
        | test_scores(replace(fits[FINETUNED], search=search), Grid.of(training), unseen, seen)
        for search in candidate_searches(plan.head)
    ]


def main() -> None:
    settings, encoder = STUDY.settings, FeatureStore(STUDY.outputs / "embed").encoder
    dataset, backend = load_dataset(settings.data, None, STUDY.folder), InProcessBackend(STUDY)
    ids = STUDY.splits.read(0, FINAL_FIT).ids
    decision = decide_finetuning(settings, encoder, dataset, ids, 0, has_gpu=False)
    inputs = prepare_inputs(STUDY, decision, backend, no_progress)
    with ProcessPoolExecutor(2, get_context("spawn")) as processes:
        results = processes.map(ablation, MODELS, [inputs] * len(MODELS))
        record("studies", (row for rows in results for row in rows))


if __name__ == "__main__":
    main()
