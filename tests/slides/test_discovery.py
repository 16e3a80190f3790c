import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from slidesurv.slides.discovery import find_slides
from tests.slides.builders import mottle
from tests.slides.other_formats import write_dicom_series, write_mirax


def discover(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"" if "empty" in name else b"x")
    files = sorted(path for path in root.rglob("*") if path.is_file())
    found = find_slides(root, files)
    accounted = [path for slide in found.slides for path in (slide.path, *slide.parts)]
    assert sorted([*accounted, *(root / file.item for file in found.excluded)]) == files
    slides = {slide.slide_id: slide.path.relative_to(root).as_posix() for slide in found.slides}
    assert len(slides) == len(found.slides)
    return slides, {file.item: file.reason for file in found.excluded}


def test_an_id_is_the_path_less_the_extension(tmp_path):
    expected = {
        "P1.a": "P1.a.svs",
        "P1.b": "P1.b.svs",
        "a/s1": "a/s1.svs",
        "b/s1": "b/s1.tiff",
        "lame é 1": "lame é 1.NDPI",
        "core": "core.ome.tif",
        "x.ome": "x.ome.svs",
        "1.10": "1.10.png",
    }
    assert discover(tmp_path, *expected.values()) == (expected, {})


def test_slides_that_would_share_an_id_keep_their_extensions(tmp_path):
    names = ["s1.svs", "s1.tiff", "s1.svs.tif", "A.svs", "a.ndpi"]
    assert discover(tmp_path, *names, "s2.svs")[0] == {"s2": "s2.svs"} | {n: n for n in names}


@given(st.sets(st.from_regex(r"(d/)?[ab](\.(svs|ome|tif))?\.(svs|tif|txt|vsi)", fullmatch=True)))
def test_every_file_is_accounted_for_once(names):
    with tempfile.TemporaryDirectory() as folder:
        slides, _ = discover(Path(folder), *names)
    assert set(slides.values()) == {name for name in names if name.endswith(("svs", "tif"))}


def test_each_unused_file_has_its_reason(tmp_path):
    causes = {
        "a.vsi": "Olympus VSI",
        "b.mrxs": 'Put the folder "b"',
        "empty.svs": "0 bytes",
        "._c.svs": "hidden",
        "notes.txt": "not a slide",
        "README": "not a slide",
        "c_label.jpg": "label image",
        "c-Macro.tif": "macro image",
        "scan.dcm": "not a DICOM whole-slide image",
    }
    slides, reasons = discover(tmp_path, *causes)
    assert not slides
    assert all(cause in reasons[name] for name, cause in causes.items())


def test_the_files_of_one_slide_are_not_slides(tmp_path):
    write_mirax(tmp_path / "m.mrxs", mottle())
    (tmp_path / "h.vms").write_text(
        "[Virtual Microscope Specimen]\nImageFile=h.jpg\nImageFile(1,0)=h(1,0).jpg\n"
        "MapFile=h_map2.jpg\nMacroImage=h_macro.jpg\nNoLayers=1\n"
    )
    others = ["m/Thumbs.jpg", "h.jpg", "h(1,0).jpg", "h_map2.jpg", "h_macro.jpg"]
    assert discover(tmp_path, *others) == ({"m": "m.mrxs", "h": "h.vms"}, {})


def test_a_dicom_series_is_one_slide(tmp_path):
    write_dicom_series(tmp_path / "P1", mottle())
    write_dicom_series(tmp_path / "P2", mottle(), name="a{}.dcm")
    write_dicom_series(tmp_path / "P2", mottle(), name="b{}.dcm")
    write_dicom_series(tmp_path / "P3", mottle(), name="1.2.840.{}")
    for scan in write_dicom_series(tmp_path / "P4", mottle())[1:]:
        scan.unlink()
    slides, reasons = discover(tmp_path)
    assert slides == {
        "P1": "P1/im2.dcm",
        "P2/a2": "P2/a2.dcm",
        "P2/b2": "P2/b2.dcm",
        "P3": "P3/1.2.840.2",
    }
    assert "without its scan" in reasons["P4/im0.dcm"]
    assert discover(tmp_path / "P1") == ({"P1": "im2.dcm"}, {})
