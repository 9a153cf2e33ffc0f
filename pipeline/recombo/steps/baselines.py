"""baselines: every method but g, h and f is tuned, cross-validated and fitted, on the same rows."""

from recombo.core.files import replacing, write_json
from recombo.core.record import Progress, Record, phase_of
from recombo.core.results import packed, write_result
from recombo.data.schema import FINAL_FIT
from recombo.experiment.ablations import applying
from recombo.experiment.backend import Backend
from recombo.experiment.contest import JOINED, Entry, enter, screen
from recombo.experiment.own_methods import check_methods
from recombo.experiment.study import Study
from recombo.experiment.study_data import contest_of, is_cross_validated, training_of
from recombo.methods import METHODS, method_named
from recombo.methods.plain import with_seen_softmax

_PLAN_KEYS = ("steps", "learning_rate", "weight_decay", "augment")


def baselines(study: Study, backend: Backend, progress: Progress) -> Record:
    check_methods(study.settings)
    choices = []
    with replacing(study.outputs / "baselines") as folder:
        for repeat in study.repeats:
            entries = _entries(
                study, repeat, backend, phase_of(progress, repeat, len(study.repeats))
            )
            stored = packed({name: entry.stored() for name, entry in entries.items()})
            write_result(folder / f"entries-{repeat}", stored)
            choices.append(
                {
                    f"{name}.{key}": value
                    for name, entry in entries.items()
                    for key, value in entry.options.get("plan", entry.options).items()
                    if key in _PLAN_KEYS or "plan" not in entry.options
                }
            )
        write_json(folder / "choices.json", choices)
    return Record(
        summary=", ".join(entries),
        params={f"repeat{r}.{k}": v for r, choice in enumerate(choices) for k, v in choice.items()},
    )


def _entries(study: Study, repeat: int, backend: Backend, progress: Progress) -> dict[str, Entry]:
    contest, settings = contest_of(study, repeat), study.settings
    names = dict.fromkeys([*METHODS, *settings.methods.compare])
    candidates = {name: method_named(name).candidates(contest.setting) for name in names}
    candidates = {name: own for name, own in candidates.items() if own}
    screened = {
        name: screen(contest, name, backend, phase_of(progress, 0, 2))
        for name in candidates
        if method_named(name).is_network
    }
    candidates |= {name: [for_unseen] for name, (for_unseen, _) in screened.items()}
    # Folds serve to choose among candidates, or among methods.
    fitted = {
        name: (name, own[0], contest.training)
        for name, own in candidates.items()
        if len(own) == 1
        and not is_cross_validated(study)
        and settings.methods.choose not in (name, JOINED)
    }
    for_unseen, for_seen = screened["plain"]
    reads_raw = contest.training.projection is not None and study.target.uses_labels
    if reads_raw or "plain_seen_softmax" in applying(settings):
        # A linear layer makes little of pixels, so there this is the strongest rival.
        fitted["plain_seen_softmax"] = ("plain", with_seen_softmax(for_unseen), contest.training)
    if len(study.splits.shards(repeat, ["ceiling"])):
        # Every combination is seen by the ceiling, so its settings are chosen on seen ones.
        fitted["ceiling"] = ("plain", for_seen, training_of(study, repeat, (*FINAL_FIT, "ceiling")))
    validated = {name: own for name, own in candidates.items() if name not in fitted}
    entries = enter(contest, validated, backend, phase_of(progress, 1, 2), fitted)
    return {name: entries[name] for name in {**candidates, **fitted}}
