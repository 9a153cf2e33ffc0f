"""Free text: float32 (buckets,) of hashed word and character n-grams, of unit length."""

from collections.abc import Sequence

import numpy as np

from recombo.data.kinds.base import Kind, Preset
from recombo.data.lazy import AnyRows, collect
from recombo.data.schema import InputSpec

WIDTH = 2048
_BLOCK_ROWS = 1024


class DocumentKind(Kind):
    caption = "Each stripe is one bucket of hashed words and letters."

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset("mlp", 128, 16, 64, 800, 400, 3)


def hashed(texts: Sequence[str], spec: InputSpec) -> AnyRows:
    """Half of a row counts words. The other counts letters, for scripts without spaces."""
    from sklearn.feature_extraction.text import HashingVectorizer
    from sklearn.preprocessing import normalize

    shared = {"n_features": spec.shape[0] // 2, "dtype": np.float32}
    halves = [
        HashingVectorizer(ngram_range=(1, 2), token_pattern=r"\w+", **shared),
        HashingVectorizer(analyzer="char_wb", ngram_range=(2, 4), **shared),
    ]
    parts = (texts[at : at + _BLOCK_ROWS] for at in range(0, len(texts), _BLOCK_ROWS))
    return collect(
        normalize(np.hstack([half.transform(part).toarray() for half in halves])) for part in parts
    )
