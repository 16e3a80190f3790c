// The list of patients: sorted, searched, and drawn only where it is in sight.

import { byId, duration, element, signed } from "./text.js";

const ROW_PX = 40;
const UNITS = { years: " y", months: " mo", days: " d" };
const naturally = new Intl.Collator(undefined, { numeric: true }).compare;

export class PatientList {
  #study;
  #box = byId("patients");
  #sort = "risk";
  #direction = -1;
  #risks = null;
  #order = [];
  #chosen = null;
  #onChoose;

  constructor(study, onChoose) {
    this.#study = study;
    this.#onChoose = onChoose;
    this.#box.onscroll = () => this.#draw();
    new ResizeObserver(() => this.#draw()).observe(this.#box);
    this.#box.onkeydown = (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!step) return;
      event.preventDefault();
      this.step(step);
    };
    byId("search").oninput = () => this.#arrange();
    byId("search").onkeydown = (event) => {
      if (event.key === "Enter" && this.#order.length) onChoose(this.#order[0]);
    };
    for (const button of byId("columns").children) {
      button.onclick = () => {
        const sort = button.dataset.sort;
        this.#direction = sort === this.#sort ? -this.#direction : sort === "risk" ? -1 : 1;
        this.#sort = sort;
        this.#arrange();
      };
    }
  }

  get first() {
    return this.#order[0] ?? 0;
  }

  setRisks(risks) {
    this.#risks = risks;
    this.#arrange();
  }

  step(by) {
    const next = this.#order[this.#order.indexOf(this.#chosen) + by];
    if (next !== undefined) this.#onChoose(next);
  }

  mark(number) {
    this.#chosen = number;
    const top = this.#order.indexOf(number) * ROW_PX;
    const lowest = top + ROW_PX - this.#box.clientHeight;
    if (top >= 0) this.#box.scrollTop = Math.min(Math.max(this.#box.scrollTop, lowest), top);
    this.#draw();
  }

  #arrange() {
    if (!this.#risks) return;
    const { patients, slides } = this.#study;
    const wanted = byId("search").value.trim().toLowerCase();
    const matches = ({ id, slides: own }) =>
      [id, ...own.map((slide) => slides[slide])].some((name) => name.toLowerCase().includes(wanted));
    const compare = {
      id: (a, b) => naturally(patients[a].id, patients[b].id),
      risk: (a, b) => this.#risks.risk[a] - this.#risks.risk[b],
      time: (a, b) => patients[a].time - patients[b].time,
    }[this.#sort];
    this.#order = [...patients.keys()]
      .filter((number) => matches(patients[number]))
      .sort((a, b) => this.#direction * compare(a, b));
    for (const { dataset } of byId("columns").children) {
      if (dataset.sort === this.#sort) dataset.order = this.#direction;
      else delete dataset.order;
    }
    const part = wanted ? `${this.#order.length.toLocaleString()} of ` : "";
    byId("count").textContent = `${part}${patients.length.toLocaleString()} patients`;
    this.#box.scrollTop = 0;
    this.#draw();
  }

  #draw() {
    const start = Math.floor(this.#box.scrollTop / ROW_PX);
    const inSight = this.#order.slice(start, start + this.#box.clientHeight / ROW_PX + 2);
    const sheet = this.#box.firstChild ?? this.#box.appendChild(element("div"));
    sheet.style.height = `${this.#order.length * ROW_PX}px`;
    sheet.replaceChildren(...inSight.map((number, place) => this.#row(number, start + place)));
  }

  #row(number, place) {
    const { id, time, event, slides } = this.#study.patients[number];
    const group = this.#risks.group[number];
    const cell = (text, detail, className = "") =>
      element("div", {}, text, element("small", { className }, detail));
    const row = element(
      "div",
      { className: "row", role: "option", title: id, onclick: () => this.#onChoose(number) },
      cell(id, slides.length > 1 ? `${slides.length} slides` : ""),
      cell(signed(this.#risks.risk[number]), group, `group ${group}`),
      cell(duration(time) + (UNITS[this.#study.unit] ?? ""), event ? this.#study.eventWord : "censored"),
    );
    row.setAttribute("aria-selected", number === this.#chosen);
    row.style.top = `${place * ROW_PX}px`;
    return row;
  }
}
