"""Registry of input kinds, keyed by the name that splits and models store."""

from recombo.data.kinds.audio import AudioKind
from recombo.data.kinds.base import Kind
from recombo.data.kinds.image import ImageKind
from recombo.data.kinds.table import FeatureKind, TableKind
from recombo.data.kinds.text import DocumentKind, LetterKind, SequenceKind

KINDS: dict[str, Kind] = {
    "image": ImageKind(),
    "audio": AudioKind(),
    "document": DocumentKind(),
    "text": LetterKind(),
    "sequence": SequenceKind(),
    "features": FeatureKind(),
    # Must be last: kinds are tried in order, and this one matches any table or array.
    "table": TableKind(),
}
