"""Reads a table from delimited text, a workbook, JSON or Parquet, by its file's suffix."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recombo.core.errors import RecomboError, wrap_parse_errors
from recombo.core.text import decoding_error, detect_encoding, unescape_formula
from recombo.data.lazy import check_disk_space, check_size
from recombo.data.parquet import open_parquet
from recombo.data.readers import table as tables
from recombo.data.readers.cells import simplify_array, to_arrow, to_mask
from recombo.data.readers.non_data import without_non_data
from recombo.data.readers.table import (
    Batch,
    NumberedBatch,
    Request,
    Table,
    deduplicate_names,
    normalize_name,
)

# A row's number in its file, from 1, and its cells.
Row = tuple[int, list[Any]]
MAX_LINE = 1 << 26  # characters in a line, or in a cell, of a text file
PARQUET_SUFFIXES = (".parquet", ".pq")
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# The number of leading rows that are searched for the header.
_HEAD_ROWS = 50
_CHARACTERS_PER_CELL = 5
_SAMPLE_BYTES = 1 << 16
_PARQUET_BATCH_BYTES = 8 << 20


def suffix_of(path: Path) -> str:
    """Return the lowercase suffix, ignoring compression: .csv for rows.CSV.gz."""
    return (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()


class TextFile:
    """The text of a file, compressed or not, in bounded memory."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        if not path.is_file():
            raise RecomboError(f"{path} is not a file. Check the path.")
        self.path = path
        with self._open() as file:
            blocks = iter(lambda: file.read(_SAMPLE_BYTES) + file.readline(MAX_LINE), b"")
            block = next((block for block in blocks if not block.isascii() or 0 in block), b"")
        # ASCII lines say nothing about the encoding. UTF-16, which has NULs, needs an even length.
        lines = (line for line in block.splitlines(keepends=True) if not line.isascii())
        sample = block[: len(block) // 2 * 2] if 0 in block else b"".join(lines)
        self.encoding = detect_encoding(sample, encoding)
        is_unicode = self.encoding.startswith("utf")
        self.reading = {} if is_unicode else {"encoding": self.encoding}
        note = f"{path} is not UTF-8, and was read as {self.encoding}. See data.encoding."
        self.notes = [] if is_unicode or encoding else [note]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        opener = _OPENERS.get(self.path.suffix.lower(), open)
        with wrap_parse_errors(self.path, "text file"), opener(self.path, "rb") as file:
            try:
                yield file
            except UnicodeDecodeError as error:
                raise decoding_error(self.path, error) from None

    def blocks(self) -> Iterator[str]:
        """Yield the text in blocks of whole lines."""
        size = 0
        with self._open() as binary, io.TextIOWrapper(binary, self.encoding) as file:
            while text := file.read(_CHARACTERS_PER_CELL * tables.BATCH_CELLS):
                text += (rest := file.readline(MAX_LINE))
                check_size(size := size + len(text), self.path)
                if len(rest) == MAX_LINE or "\0" in text:
                    raise RecomboError(
                        f"{self.path} has a NUL, or a line past the limit of {MAX_LINE:,} "
                        "characters. Save it as UTF-8 text."
                    )
                # Concatenated files keep their byte order marks, so any line may have one.
                yield text.replace("\ufeff", "").removesuffix("\x1a")


def _is_blank(cells: Iterable[Any]) -> bool:
    return all(cell is None or not str(cell).strip() for cell in cells)


def _count_columns(cells: Sequence[Any], columns: Sequence[str]) -> int:
    titles = {normalize_name(str(cell)).removeprefix("# ") for cell in cells}
    return sum(normalize_name(column).removeprefix("# ") in titles for column in columns)


def _head(rows: Iterable[Row]) -> list[Row]:
    return list(islice((row for row in rows if not _is_blank(row[1])), _HEAD_ROWS))


def _find_header(head: list[Row], request: Request) -> Row:
    """Return the header row: the one with the most expected column names.

    A tie goes to the first row with over half the cells of the widest row, which skips titles.
    """
    widths = {number: sum(not _is_blank([cell]) for cell in cells) for number, cells in head}
    widest = max(widths.values())
    return max(
        head, key=lambda row: (_count_columns(row[1], request.columns), 2 * widths[row[0]] > widest)
    )


class _Layout:
    """The header of a text file or a sheet, which turns the rows below it into a table."""

    def __init__(self, path: Path, head: list[Row], request: Request, is_text: bool) -> None:
        if not head:
            raise RecomboError(f"{path} is empty.")
        self.path, self.request, self.is_text = path, request, is_text
        self.unit = "line" if is_text else "row"
        self.number, self.header = _find_header(head, request)
        titles = [" ".join(str("" if cell is None else cell).split()) for cell in self.header]
        body = [cells for number, cells in head if number > self.number and cells != self.header]
        if titles[0] == "#" and all(len(cells) == len(titles) - 1 for cells in body):
            del titles[0]  # NumPy's savetxt puts a # before its header.
        elif all(len(cells) == len(titles) + 1 for cells in body):
            # R's write.table gives its row names no title.
            if len({cells[0] for cells in body}) == len(body) and any(c[-1].strip() for c in body):
                titles.insert(0, "rownames" if _count_columns(titles, ["id"]) else "id")
        elif titles[0] not in request.columns:
            titles[0] = titles[0].removeprefix("# ")
        while not titles[-1]:
            titles.pop()
        titles = [title or f"Unnamed: {index}" for index, title in enumerate(titles)]
        self.names, self.repeated = deduplicate_names(titles)
        self.blank_rows: set[int] = set()
        self.remarks: set[str] = set()
        if self.number > head[0][0]:
            self.remarks.add(f"took {self.unit} {self.number} as the header, below title rows")

    def to_batches(self, rows: Iterable[Row]) -> Iterator[NumberedBatch]:
        """Yield the rows below the header as one batch, if there are any."""
        width, kept = len(self.names), {}
        for number, cells in rows:
            # An empty line does not count as a row, but a line of separators does.
            if number <= self.number or (len(cells) < width and _is_blank(cells)):
                continue
            if cells == self.header:
                self.remarks.add("skipped repeats of the header")
                continue
            if len(cells) < width or not _is_blank(cells[width:]):
                # In text, a stray separator has shifted the cells.
                if self.is_text:
                    raise RecomboError(
                        f"{self.path}, line {number}: {len(cells)} cells under a header of "
                        f"{width}. Give each column a name and each row a cell for it, quote a "
                        "cell that holds the separator, and remove notes and totals."
                    )
                self.remarks.add("left out cells to the right of the header")
            kept[number] = cells[:width]
            if _is_blank(kept[number]):
                self.blank_rows.add(number)
        if kept:
            columns = map(to_arrow, zip(*kept.values(), strict=True))
            yield list(kept), dict(zip(self.names, columns, strict=True))

    def to_table(self, batches: Iterator[NumberedBatch], **fields: Any) -> Table:
        fields |= {"unit": self.unit, "repeated": self.repeated}
        table = Table.from_stream(
            str(self.path), islice(batches, self.request.max_batches), **fields
        )
        table.notes.extend(f"{self.path}: {remark}." for remark in sorted(self.remarks))
        blank_rows = [] if self.request.keeps_blank_rows else list(self.blank_rows)
        return table.without_rows(np.flatnonzero(np.isin(table.row_numbers, blank_rows)).tolist())


def _read_delimited(path: Path, request: Request) -> Table:
    """Read with the separator that a first line "sep=;" declares, or else that of the header."""
    file = TextFile(path, request.encoding)
    csv.field_size_limit(MAX_LINE)
    blocks = file.blocks()
    lines = io.StringIO(next(blocks, "")).readlines()
    if declared := re.fullmatch(r"(?i)sep=(.)\n", "".join(lines[:1])):
        lines[0] = "\n"
    heads = {
        sep: _head(_split_lines(lines, sep)) for sep in (declared[1] if declared else "\t;|, ")
    }

    def fit(separator: str) -> tuple[int, bool, int]:
        """The expected columns that it finds, and the rows that it makes as wide as the header."""
        head = heads[separator]
        header = _find_header(head, request)[1] if head else []
        n_rows = sum(len(cells) == len(header) > 1 for _, cells in head)
        # Spaces also separate words, so they must find more columns than any other separator.
        return _count_columns(header, request.columns), separator != " ", n_rows

    separator = max(heads, key=fit)
    layout = _Layout(path, heads[separator], request, is_text=True)

    def stream() -> Iterator[NumberedBatch]:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        while reader.line_num < layout.number:
            next(reader)
        number = reader.line_num + 1
        for text in chain(["".join(lines[reader.line_num :])], blocks):
            if batch := _parse_block(text, separator, layout):
                yield range(number, number + len(batch[layout.names[0]])), batch
            else:
                # A block must not end inside a quoted cell.
                while _ends_in_quotes(text, separator) and (more := next(blocks, "")):
                    text += more
                rows = _split_lines(io.StringIO(text).readlines(), separator, number, path)
                yield from layout.to_batches(rows)
            number += text.count("\n")

    reading = {**file.reading, "separator": separator}
    return layout.to_table(stream(), reading=reading, notes=file.notes)


def _parse_block(text: str, separator: str, layout: _Layout) -> Batch | None:
    """Parse lines with Arrow, which is fast. None unless each is one ordinary row of data."""
    if separator == " " or f"{separator} " in text or re.search("'[-=@+\t']", text):
        return None
    with suppress(pa.ArrowInvalid):
        # An Arrow thread that frees Python's bytes while Python exits would abort the process.
        content = pa.array([text], pa.large_string())[0].as_buffer()
        parsed = pyarrow.csv.read_csv(
            content,
            pyarrow.csv.ReadOptions(block_size=len(content) + 1, column_names=layout.names),
            pyarrow.csv.ParseOptions(delimiter=separator),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(layout.names, pa.string())),
        )
        columns = [column.chunk(0) for column in parsed.columns if len(column)]
        if len(parsed) == text.count("\n") > 0 and "\n" not in columns[-1][-1].as_py():
            # A blank row, or a repeat of the header, shows at both of its ends.
            ends = [pc.is_in(columns[k], pa.array(["", layout.header[k]])) for k in (0, -1)]
            if not to_mask(pc.and_(*ends)).any():
                return dict(zip(layout.names, columns, strict=True))
    return None


def _ends_in_quotes(text: str, separator: str) -> bool:
    lines = chain(io.StringIO(text), ["\n"])
    return '"' in text and bool(
        [*csv.reader(lines, delimiter=separator, skipinitialspace=True)][-1]
    )


def _split_lines(
    lines: list[str], separator: str, first: int = 1, path: Path | None = None
) -> Iterator[Row]:
    """Yield each row with the number of its first line. With `path`, broken quotes are an error."""
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True}
    reader, start = csv.reader(lines, **dialect), 0
    for cells in reader:
        # An unclosed quote swallows the lines that follow. Strict parsing detects that.
        if path and (reader.line_num > start + 1 or (cells and cells[-1].endswith("\n"))):
            with wrap_parse_errors(f"{path}, line {first + start}, by its quoting,", "row"):
                list(csv.reader(lines[start : reader.line_num], strict=True, **dialect))
        has_apostrophe = "'" in lines[start] or reader.line_num > start + 1
        yield first + start, list(map(unescape_formula, cells)) if has_apostrophe else cells
        start = reader.line_num


def _read_workbook(path: Path, request: Request) -> Table:
    """Read the requested sheet, or else the one whose header has the most expected columns."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum

    with wrap_parse_errors(path, "xlsx file"), zipfile.ZipFile(path) as archive:
        check_size(sum(entry.file_size for entry in archive.infolist()), path)
        book = CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
        titles = [s.name for s in book.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
        named = [t for t in titles if normalize_name(t) == normalize_name(request.sheet or "")]
        sheets = {
            title: _sheet_rows(book.get_sheet_by_name(title, load_merged_cells=True))
            for title in named or titles
        }
    if request.sheet and not (named or request.for_prediction):
        raise RecomboError(f"{path} has no sheet {request.sheet}. It has {', '.join(titles)}.")
    scores = {}
    for title, rows in sheets.items():
        if head := _head(rows):
            header = _find_header(head, request)[1]
            is_wanted = not _count_columns(header, request.other_columns)
            scores[title] = is_wanted, _count_columns(header, request.columns)
    best = [title for title in scores if scores[title] == max(scores.values())] or list(sheets)[:1]
    if len(best) > 1:
        remedy = f"Call one {request.sheet}" if request.sheet else "Name one in data.sheet"
        raise RecomboError(
            f"{path}: the sheets {', '.join(best)} could each be the data. {remedy}, or save it "
            "as a file of its own."
        )
    rows = sheets[best[0]]
    layout = _Layout(path, _head(rows), request, is_text=False)
    return layout.to_table(layout.to_batches(rows), reading={"sheet": best[0]})


def _sheet_rows(sheet: Any) -> list[Row]:
    """Return a sheet's rows. A cell that is merged over several rows is in each of them."""
    rows = sheet.to_python(preserve_errors=True, empty_as_none=True)
    # An error such as #DIV/0! becomes its text.
    rows = [[getattr(cell, "value", cell) for cell in cells] for cells in rows]
    top, left = sheet.start or (0, 0)
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():
        if first >= top and column >= left:
            for cells in rows[first - top + 1 : last - top + 1]:
                span = slice(column - left, column - left + 1)
                cells[span] = rows[first - top][span]
    return list(enumerate(rows, top + 1))


def _read_json(path: Path, request: Request) -> Table:
    """Read JSON Lines, or one array of objects."""
    file = TextFile(path, request.encoding)
    is_array = next(file.blocks(), "").lstrip().startswith("[")
    unit = "row" if is_array else "line"
    spellings: dict[str, str] = {}

    def parse(text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise RecomboError(
                f"{path}, line {first_line + error.lineno - 1}: not a whole JSON object "
                f"({error.msg}). Write one object a line, or one array of them."
            ) from None

    def to_batch(records: dict[int, Any]) -> NumberedBatch:
        for number in (n for n, record in records.items() if not isinstance(record, dict)):
            raise RecomboError(f"{path}, {unit} {number}: expected an object of named values.")
        batch = {}
        for key in dict.fromkeys(chain.from_iterable(records.values())):
            if (first := spellings.setdefault(normalize_name(key), key)) != key:
                raise RecomboError(f"{path} has both {first!r} and {key!r}. Use one spelling.")
            batch[key.strip()] = to_arrow([record.get(key) for record in records.values()])
        return list(records), batch

    def stream() -> Iterator[NumberedBatch]:
        number = 1
        for text in ["".join(file.blocks())] if is_array else file.blocks():
            if is_array:
                records = dict(enumerate(parse(text, 1), 1))
            else:
                lines = enumerate(text.split("\n"), number)
                records = {n: parse(line, n) for n, line in lines if line.strip()}
            number += text.count("\n")
            if records:
                yield to_batch(records)

    fields = {"unit": unit, "reading": file.reading, "notes": file.notes}
    with wrap_parse_errors(path, "JSON file"):
        return Table.from_stream(str(path), islice(stream(), request.max_batches), **fields)


def read_parquet(paths: Sequence[Path], root: Path, request: Request) -> Table:
    """Read the file `root`, or shards and Hive partitions of that folder, as one table."""
    import pyarrow.dataset as ds

    with wrap_parse_errors(root, "Parquet file"):
        files, base = list(map(str, paths)), str(root if root.is_dir() else root.parent)
        options = {"format": "parquet", "partition_base_dir": base}
        # Inferred types would turn the partition 01 into 1.
        folders = paths[0].relative_to(base).parts[:-1]
        keys = [folder.partition("=")[0] for folder in folders if "=" in folder]
        hive = ds.partitioning(pa.schema(dict.fromkeys(keys, pa.string())), flavor="hive")
        shards = list(ds.dataset(files, hive.schema, partitioning=hive, **options).get_fragments())
        shards = [shard for shard in shards if shard.metadata.num_rows]
    if not shards:
        raise RecomboError(f"{root} has no rows of data.")
    stored = _titles(shards[0])
    for shard in shards:
        for name in sorted(stored.keys() ^ _titles(shard).keys()):
            raise RecomboError(
                f"Only one of {shards[0].path} and {shard.path} has the column {name}. Keep the "
                "files of one table in the folder."
            )
    sizes = [_parquet_size(shard.metadata) for shard in shards]
    check_disk_space(sum(sizes), root)

    def read(names: Sequence[str]) -> Iterator[Batch]:
        for shard, size in zip(shards, sizes, strict=True):
            n_rows = shard.metadata.num_rows * _PARQUET_BATCH_BYTES // max(size, 1)
            n_rows = max(1, min(n_rows, tables.BATCH_CELLS // 8))
            partition, titles = ds.get_partition_keys(shard.partition_expression), _titles(shard)
            columns = [name for name in names if name in titles]
            features = _parquet_metadata(shard, "huggingface").get("info", {}).get("features", {})
            with open_parquet(Path(shard.path)) as file:
                for records in file.iter_batches(n_rows, columns=[titles[k] for k in columns]):
                    arrays = dict(zip(records.schema.names, records.columns, strict=True))
                    batch = {name: simplify_array(arrays[titles[name]]) for name in columns}
                    batch = {k: _decode_classes(v, features.get(k)) for k, v in batch.items()}
                    for name in set(names) - set(batch):
                        value = pa.scalar(partition.get(name), pa.string())
                        batch[name] = pa.repeat(value, len(records))
                    yield {name: batch[name] for name in names}

    table = Table(
        str(root),
        list(dict.fromkeys([*stored, *keys])),
        lambda names: islice(read(names), request.max_batches),
        range(1, sum(shard.metadata.num_rows for shard in shards) + 1),
        repeated=deduplicate_names([name.strip() for name in shards[0].physical_schema.names])[1],
    )
    index = _parquet_metadata(shards[0], "pandas").get("index_columns", ())
    return replace(table, index_columns=[name for name in index if isinstance(name, str)])


def _titles(shard: Any) -> dict[str, str]:
    """The stored title of each column, without the unnamed index that pandas saves."""
    titles = shard.physical_schema.names
    return {title.strip(): title for title in titles if not title.startswith("__index_level_")}


def _parquet_size(metadata: Any) -> int:
    """The bytes that a file's values take once they are read, at four or more for each."""
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    n_values = sum(group.column(k).num_values for group in groups for k in range(group.num_columns))
    return int(max(4 * n_values, sum(group.total_byte_size for group in groups)))


def _parquet_metadata(shard: Any, writer: str) -> dict[str, Any]:
    with wrap_parse_errors(shard.path, "Parquet file"):
        return dict(json.loads((shard.physical_schema.metadata or {}).get(writer.encode(), "{}")))


def _decode_classes(cells: pa.Array, feature: Any) -> pa.Array:
    """Replace the indices of a Hugging Face ClassLabel column by names, and -1 by null."""
    names = feature.get("names") if isinstance(feature, dict) else None
    if not names or not pa.types.is_integer(cells.type):
        return cells
    return pa.array(names).take(pc.index_in(cells.cast(pa.int64()), pa.array(range(len(names)))))


TABLE_READERS: dict[str, Callable[[Path, Request], Table]] = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], _read_delimited),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _read_json),
    **dict.fromkeys(PARQUET_SUFFIXES, lambda path, request: read_parquet([path], path, request)),
    **dict.fromkeys([".xlsx", ".xlsm"], _read_workbook),
}


def read_table(path: Path, request: Request) -> Table:
    """Read the rows of data in a file. Features, labels, outcomes and the rest all come here."""
    table = read_all_rows(path, request)
    return table if request.max_batches else without_non_data(table, request.levels)


def read_all_rows(path: Path, request: Request) -> Table:
    if not path.is_file():
        raise RecomboError(f"{path} is not a file. Check the path.")
    if suffix_of(path) not in TABLE_READERS:
        raise RecomboError(
            f"{path} is of a kind that recombo cannot read. Save it as CSV, TSV, Parquet, "
            "JSON Lines, xlsx, .npy, .npz, HDF5 or .h5ad."
        )
    return TABLE_READERS[suffix_of(path)](path, request)
