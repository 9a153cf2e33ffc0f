"""The methods that read the features of a fine-tuned encoder. `recombo.finetuning` trains it."""

from dataclasses import replace

import numpy as np

from recombo.core.journal import Result, pack_results, unpack_results
from recombo.data.projection import Projection, View
from recombo.methods.base import Method, Options, Scorer, TrainingSet
from recombo.methods.grid import Grid
from recombo.methods.network import Network
from recombo.models.targets import Target

FINETUNED = "finetuned"


class Finetuned(Network):
    """The slots, h and f that were trained together with the encoder, as the top of g."""

    description = "Li's method with the pretrained encoder trained as the body of g."
    is_rival = False
    reads_finetuned = True


class OnFinetunedFeatures(Method):
    """Another method, fitted on the principal components of the fine-tuned features."""

    is_rival = False
    reads_finetuned = True

    def __init__(self, name: str, method: Method) -> None:
        self.description = f"{name}, on the features of the fine-tuned encoder."
        self._method = method

    def applies_to(self, target: Target, level_counts: tuple[int, ...]) -> bool:
        return self._method.applies_to(target, level_counts)

    def fit(self, options: Options, training: TrainingSet, device: str) -> Result:
        features = np.asarray(training.sample().inputs)
        projection = Projection.fit(View((FINETUNED,)), features, has_units=False)
        fit = self._method.fit(options, replace(training, projection=projection), device)
        return pack_results({"projection": projection.stored(), "fit": fit})

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        parts = unpack_results(fitted)
        projection = Projection.from_stored(parts["projection"])
        score = self._method.scorer(parts["fit"], grid, device, precision)
        return lambda rows: score(projection(rows))
