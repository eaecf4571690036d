"""The parts of a model, each at its sizes and with the user's samples as it reads them."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from opcheck.core.errors import InputError
from opcheck.core.io.folder import shapes_by_part
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.io.read_sample import read_sample
from opcheck.core.io.samples import Samples
from opcheck.core.resize.sized import load_sized


class Parts:
    def __init__(self, files: Sequence[Path], samples: Samples | None, shapes: Sequence[str]):
        self.samples, self.shapes = samples, shapes_by_part(files, shapes)
        self.as_stored = {file: load(file) for file in files}
        self._sized: dict[Path, ir.Model] = {}
        self._readers: dict[Path, Samples] = {}

    def at_its_sizes(self, part: Path) -> ir.Model:
        """Samples need only the inputs, so a model is not analysed for them."""
        if part not in self._sized and self.shapes[part]:
            self._sized[part] = load_sized(part, self.shapes[part], approximate=True).judged
        elif part not in self._sized:
            self._sized[part] = self.as_stored[part] if self.samples else prepare(load(part))
        return self._sized[part]

    def reader(self, part: Path) -> Samples:
        assert self.samples
        if part not in self._readers:
            self._readers[part] = self.samples.for_model(part, lambda: self.at_its_sizes(part))
        return self._readers[part]

    def refusal(self, part: Path) -> InputError | None:
        """Why the samples are not for this part."""
        try:
            read_sample(self.reader(part), 0, self.at_its_sizes(part))
        except InputError as error:
            return error
        return None
