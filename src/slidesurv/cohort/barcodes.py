"""What a TCGA barcode tells: the patient, the hospital and the kind of specimen."""

import re
from dataclasses import dataclass

_BARCODE = re.compile(
    r"(?<![A-Z0-9])(TCGA-([A-Z0-9]{2})-[A-Z0-9]{4})(?![A-Z0-9])(?:-(\d\d)(?!\d))?", re.IGNORECASE
)
_PRIMARY = (1, 3, 9)
_SPECIMENS = (
    ((2, 4), "a recurrence"),
    ((5,), "a later primary tumour"),
    ((6, 7), "a metastasis"),
    (range(10, 20), "normal tissue"),
)


@dataclass(frozen=True)
class Barcode:
    patient: str
    site: str
    sample_type: int | None

    @property
    def not_primary(self) -> str | None:
        """Why the specimen is left out by default, if it is."""
        if self.sample_type is None or self.sample_type in _PRIMARY:
            return None
        kinds = (name for codes, name in _SPECIMENS if self.sample_type in codes)
        return (
            f"not a primary tumour: {next(kinds, 'another specimen')} "
            f"(TCGA sample type {self.sample_type:02})"
        )


def find_barcode(text: str) -> Barcode | None:
    """The last barcode in a name or path, so that a file's own outranks its folder's."""
    found = _BARCODE.findall(text)
    if not found:
        return None
    patient, site, sample_type = found[-1]
    return Barcode(patient.upper(), site.upper(), int(sample_type) if sample_type else None)
