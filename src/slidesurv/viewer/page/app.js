// What is chosen, and fetching what that needs. Every address is relative to the page's own.

import { PatientList } from "./patients.js";
import { showPrognosis } from "./prognosis.js";
import { placePatch, showGallery, showLegend, showPatch } from "./readouts.js";
import { Stage } from "./stage.js";
import { ATTENTION, byId, element, headName, press, signed } from "./text.js";

const NO_PYRAMID = "This slide has no pyramid, so its first overview takes a while.";

const chosen = { model: 0, patient: null, slide: null, measure: 0, head: 0 };
/** Of the chosen patient: the maps' summary, and each slide's description. */
let maps = null;
let scenes = new Map();
/** The slide on the stage, which lags the chosen one while it loads. */
let staged = null;
let hovered = { patch: null };

const notes = { server: [], maps: [], slide: [] };
const waits = { maps: "", slide: "" };
const running = {};

function note(kind, ...texts) {
  notes[kind] = texts;
  byId("notes").replaceChildren(...Object.values(notes).flat().map((text) => element("p", {}, text)));
}

function wait(kind, text) {
  waits[kind] = text;
  byId("busy").textContent = Object.values(waits).join(" ").trim();
  byId("busy").hidden = !byId("busy").textContent;
}

function cancel(...kinds) {
  kinds.forEach((kind) => running[kind]?.abort());
}

/** Do some work in place of the last of its kind, so that a late answer never shows. */
async function replacing(kind, work) {
  cancel(kind);
  const { signal } = (running[kind] = new AbortController());
  async function get(path) {
    const reply = await fetch(path, { signal }).catch(() => {
      throw new Error("The viewer does not answer. Check that slidesurv view and any tunnel still run.");
    });
    if (!reply.ok) throw new Error(await reply.text());
    const isJson = reply.headers.get("Content-Type") === "application/json";
    const content = isJson ? await reply.json() : await reply.arrayBuffer();
    signal.throwIfAborted();
    return content;
  }
  try {
    return await work(get);
  } catch (error) {
    if (signal.aborted) return;
    note("server", error.message);
    wait("maps", "");
  }
}

const patientPath = () => `models/${chosen.model}/patients/${chosen.patient}`;

function chooseModel(model) {
  return replacing("model", async (get) => {
    list.setRisks(await get(`models/${model}`));
    chosen.model = model;
    const bookmarked = Number(/^#(\d+)$/.exec(location.hash)?.[1]);
    choosePatient(chosen.patient ?? (study.patients[bookmarked] ? bookmarked : list.first));
  });
}

function choosePatient(number) {
  const patient = study.patients[number];
  const another = number !== chosen.patient || notes.server.length;
  chosen.patient = number;
  maps = null;
  history.replaceState(null, "", `#${number}`);
  list.mark(number);
  note("server");
  note("maps");
  wait("maps", "Working out the maps…");
  showPrognosis(study, patient, null);
  if (another) chooseSlide(patient.slides[0]);
  showMaps();
  return replacing("patient", async (get) => {
    showPrognosis(study, patient, await get(patientPath()));
    const summary = await get(`${patientPath()}/maps`);
    const described = new Map();
    for (const slide of patient.slides) described.set(slide, await get(`slides/${slide}`));
    wait("maps", "");
    if (summary.problem) return note("maps", `There are no maps. ${summary.problem}`);
    [maps, scenes] = [summary, described];
    if (chosen.head > maps.heads || maps.heads === 1) chosen.head = 0;
    if (chosen.measure === ATTENTION && !maps.hasAttention) chosen.measure = 0;
    showMaps();
  });
}

function chooseSlide(slide, patch = null) {
  if (slide === staged?.slide && patch !== null) return stage.flyTo(patch);
  chosen.slide = slide;
  staged = null;
  stage.clear();
  note("slide");
  showTabs();
  showLayer();
  return replacing("slide", async (get) => {
    const scene = await get(`slides/${slide}`);
    const corners = scene.patches && new Float32Array(await get(`slides/${slide}/patches`));
    staged = { slide, ...scene };
    note("slide", ...scene.notes);
    stage.show(slide, scene, corners);
    if (patch !== null) stage.flyTo(patch);
    showLayer();
  });
}

function showTabs() {
  const { slides } = study.patients[chosen.patient];
  const tab = (slide) => {
    const share = maps && slides.length > 1 ? ` ${signed(maps.slideShares[slide])}` : "";
    const detail = element("small", { title: "This slide’s part of the risk" }, share);
    return element("button", { onclick: () => chooseSlide(slide) }, study.slides[slide], detail);
  };
  byId("slides").replaceChildren(...slides.map(tab));
  press(byId("slides").children, slides.indexOf(chosen.slide));
}

const gallery = (id, patches, measure) =>
  showGallery(id, patches ?? [], maps?.legends[measure][0], {
    names: study.slides,
    hasImage: (slide) => scenes.get(slide).image,
    onChoose: chooseSlide,
  });

function showMaps() {
  showTabs();
  gallery("raising", maps?.raising, 0);
  gallery("lowering", maps?.lowering, 0);
  const scaled = "Red and blue are scaled to this patient’s own values.";
  byId("how").textContent = maps ? [`${maps.nPatches.toLocaleString()} patches.`, ...maps.notes, scaled].join(" ") : "";
  if (maps) {
    const button = (share, head) => {
      const title = `The part of the risk from ${headName(head)}: ${signed(share)}`;
      return element("button", { title, onclick: () => choose({ head }) }, head || "All");
    };
    byId("heads").replaceChildren(...maps.shares.map(button));
    byId("head-choice").hidden = maps.heads === 1;
    byId("measures").children[ATTENTION].hidden = !maps.hasAttention;
  }
  choose({});
}

function choose(changes) {
  const { measure, head } = Object.assign(chosen, changes);
  press(byId("measures").children, measure);
  press(byId("heads").children, head);
  byId("attended-title").textContent = `Most attended${maps?.heads > 1 ? `, by ${headName(head)}` : ""}`;
  gallery("attended", measure === ATTENTION ? maps?.attended[head] : [], ATTENTION);
  showLayer();
}

function showLayer() {
  hover(null);
  if (!maps || !staged?.patches) {
    cancel("layer");
    stage.paint(null);
    return showLegend(null);
  }
  const { slide, measure, head } = chosen;
  const legend = maps.legends[measure][Math.min(head, 1)];
  return replacing("layer", async (get) => {
    const values = await get(`${patientPath()}/slides/${slide}/measures/${measure}/heads/${head}`);
    stage.paint(new Float32Array(values), legend);
    showLegend(legend, measure, head, maps.heads);
  });
}

function hover(patch, pointer) {
  const same = patch === hovered.patch;
  hovered = { patch: maps ? patch : null, pointer };
  if (hovered.patch === null) {
    byId("hover").hidden = true;
    return;
  }
  placePatch(pointer);
  if (!same) readHovered();
}

/** One question at a time, since cancelling one for each patch crossed would drop connections. */
let reading = false;
async function readHovered() {
  if (reading) return;
  reading = true;
  const path = () => `${patientPath()}/slides/${chosen.slide}/patches/${hovered.patch}`;
  const asked = path();
  const values = await replacing("hover", (get) => get(asked));
  reading = false;
  if (!values || hovered.patch === null) return;
  if (asked !== path()) return readHovered();
  showPatch(stage.boxOf(hovered.patch), values, chosen.head, maps);
  placePatch(hovered.pointer);
}

function setOpacity() {
  stage.setOpacity(byId("shown").checked ? Number(byId("opacity").value) : 0);
}

function onKey({ key, target, ctrlKey, metaKey, altKey }) {
  if (ctrlKey || metaKey || altKey || target.matches("[type=search], select")) return;
  const actions = {
    j: () => list.step(1),
    k: () => list.step(-1),
    f: () => stage.fit(),
    m: () => byId("shown").click(),
  };
  if (/^\d$/.test(key) && maps?.heads > 1 && key <= maps.heads) choose({ head: Number(key) });
  actions[key.toLowerCase()]?.();
}

const study = await replacing("study", (get) => get("study"));
const list = new PatientList(study, choosePatient);
const stage = new Stage({
  onHover: hover,
  onLoading: (loading) => wait("slide", loading && staged?.image?.slow ? NO_PYRAMID : ""),
  // An image does not say why it failed, and the same address as text does.
  onTileError: (address) => replacing("tile", (get) => get(address)),
});

byId("study").textContent = study.name;
byId("model").append(...study.models.map((label) => element("option", {}, label)));
byId("model").disabled = study.models.length === 1;
byId("model").onchange = ({ target }) => chooseModel(target.selectedIndex);
[...byId("measures").children].forEach((button, measure) => (button.onclick = () => choose({ measure })));
byId("shown").onchange = setOpacity;
byId("opacity").oninput = () => {
  byId("shown").checked = true;
  setOpacity();
};
document.addEventListener("keydown", onKey);
setOpacity();
chooseModel(0);
