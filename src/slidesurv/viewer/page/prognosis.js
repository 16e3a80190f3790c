// A patient's outcome, risk and predicted survival curve.

import { byId, duration, element, signed } from "./text.js";

const PLOT = { left: 36, right: 288, top: 10, bottom: 118 };

const term = (name, value) => element("div", {}, element("dt", {}, name), element("dd", {}, value));

/** With no prediction yet, it shows what the list already knows, and nothing of the last patient. */
export function showPrognosis(study, patient, prediction) {
  const when = `${duration(patient.time)} ${study.unit}`;
  const happened = patient.event ? study.eventWord : "censored";
  byId("patient").textContent = patient.id;
  byId("outcome").textContent = `${happened[0].toUpperCase()}${happened.slice(1)} at ${when}`;
  for (const id of ["risk", "shares", "held-out"]) byId(id).replaceChildren();
  byId("prognosis").hidden = !prediction?.curve;
  if (!prediction) return;

  const { risk, group, clinical, covariates, fold, trainedOn, curve, horizons } = prediction;
  const ratio = Number(Math.exp(risk).toPrecision(2));
  byId("risk").append(
    "Risk ",
    element("strong", {}, signed(risk)),
    element("span", { className: `group ${group}` }, group),
    element("small", {}, `A log hazard ratio: ${ratio} times the average training patient’s hazard`),
  );
  if (clinical !== null) {
    byId("shares").append(
      term("From the slides (the maps)", signed(risk - clinical)),
      term(`From ${covariates?.join(", ") ?? "the covariates"}`, signed(clinical)),
    );
  }
  const others = trainedOn ? ` It trained on ${trainedOn.toLocaleString()} others.` : "";
  byId("held-out").textContent =
    `Risk, curve and maps come from the model of fold ${fold}, which did not train on this patient.${others}`;
  if (!curve) return;

  byId("endpoint").textContent = `${study.endpoint}, predicted`;
  byId("horizons").replaceChildren(...horizons.map(([name, chance]) => term(name, percent(chance))));
  byId("curve-note").textContent = `Grey: the middle third of training patients.${study.caution}`;
  drawCurve(curve, group, patient.time, happened, study.unit);
}

function percent(chance) {
  return chance < 0.01 ? "<1%" : chance > 0.99 ? ">99%" : `${Math.round(100 * chance)}%`;
}

function shape(tag, attributes, ...text) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...text);
  return made;
}

function drawCurve({ times, survival, band }, group, ownTime, happened, unit) {
  const { left, right, top, bottom } = PLOT;
  const end = Math.max(times.at(-1), ownTime) || 1;
  const x = (time) => left + ((right - left) * time) / end;
  const y = (chance) => bottom - (bottom - top) * chance;
  const points = (chances) => chances.map((chance, at) => `${x(times[at])},${y(chance)}`);
  const label = (atX, atY, anchor, text) => shape("text", { x: atX, y: atY, "text-anchor": anchor }, text);

  const decade = 10 ** Math.floor(Math.log10(end / 6));
  const step = decade * [1, 2, 5, 10].find((factor) => end / (factor * decade) <= 7);
  const ticks = Array.from({ length: end / step + 1 }, (_, at) => Number((at * step).toPrecision(3)));
  const onLeft = ownTime > 0.7 * end;
  byId("curve").replaceChildren(
    ...[0, 0.25, 0.5, 0.75, 1].flatMap((chance) => [
      shape("line", { class: "grid", x1: left, x2: right, y1: y(chance), y2: y(chance) }),
      label(left - 4, y(chance) + 3, "end", `${100 * chance}%`),
    ]),
    ...ticks.map((time) => label(x(time), bottom + 13, "middle", time)),
    label((left + right) / 2, bottom + 26, "middle", unit),
    shape("polygon", { class: "band", points: [...points(band[0]), ...points(band[1]).reverse()].join(" ") }),
    shape("line", { class: "outcome", x1: x(ownTime), x2: x(ownTime), y1: top, y2: bottom }),
    shape("polyline", { class: `own ${group}`, points: points(survival).join(" ") }),
    label(x(ownTime) + (onLeft ? -4 : 4), top + 10, onLeft ? "end" : "start", happened),
  );
}
