// What goes with a map: its legend, one patch's values, and the top patches.

import { colourOf } from "./overlay.js";
import { ATTENTION, MEASURES, byId, element, headName, small, times } from "./text.js";

const css = (colour) => `rgb(${colour.join(" ")})`;
const spans = (texts) => texts.map((text) => element("span", {}, text));

export function showLegend(legend, measure, head, heads) {
  byId("legend").hidden = !legend;
  if (!legend) return;
  const { name, format, ends } = MEASURES[measure];
  const { low, high, colours } = legend;
  const ticks =
    measure === ATTENTION
      ? [low, 1, `≥ ${high}`]
      : [`≤ ${format(low)}`, "0", `≥ ${format(high)}`];
  byId("legend-title").textContent = heads > 1 ? `${name}, ${headName(head)}` : name;
  byId("ramp").style.background = `linear-gradient(to right, ${colours.map(css).join(",")})`;
  byId("ticks").replaceChildren(...spans(ticks));
  byId("meaning").replaceChildren(...spans(ends));
}

/** `values` is by measure and then by head, all heads together first. */
export function showPatch([x, y], values, currentHead, { heads, hasAttention }) {
  const measures = [ATTENTION, 2, 0].filter((measure) => hasAttention || measure !== ATTENTION);
  const row = (head) =>
    element(
      "tr",
      { className: head === currentHead ? "current" : "" },
      element("th", {}, heads > 1 ? head || "All" : ""),
      ...measures.map((measure) => element("td", {}, MEASURES[measure].format(values[measure][head]))),
    );
  const headings = [heads > 1 ? "Head" : "", ...measures.map((measure) => MEASURES[measure].name)];
  const shown = heads === 1 ? [0] : heads <= 16 ? values[0].keys() : new Set([0, currentHead]);
  byId("hover").replaceChildren(
    element("p", {}, `Patch at x ${Math.round(x)}, y ${Math.round(y)}`),
    element("table", {}, element("tr", {}, ...headings.map((text) => element("th", {}, text))), ...[...shown].map(row)),
  );
  byId("hover").hidden = false;
}

/** Beside the pointer, on whichever side has room. */
export function placePatch({ x, y }) {
  const { offsetWidth: width, offsetHeight: height, style } = byId("hover");
  const { clientWidth, clientHeight } = byId("stage");
  const beside = (at, size, room) => (at + 18 + size <= room ? at + 18 : Math.max(at - 18 - size, 0));
  style.translate = `${beside(x, width, clientWidth)}px ${beside(y, height, clientHeight)}px`;
}

/** A patch whose slide has no image is a square of its colour on the map. */
export function showGallery(id, patches, legend, { names, hasImage, onChoose }) {
  const gallery = byId(id);
  gallery.parentElement.hidden = !patches.length;
  gallery.replaceChildren(
    ...patches.map(({ slide, patch, value }) => {
      const src = `slides/${slide}/patches/${patch}`;
      const picture = hasImage(slide) ? element("img", { src, alt: "" }) : element("div");
      if (!hasImage(slide)) picture.style.background = css(colourOf(legend, value));
      const caption = (id === "attended" ? times : small)(value);
      const button = element("button", { title: `Go to this patch of ${names[slide]}` }, picture, caption);
      button.onclick = () => {
        document.querySelector(".gallery [aria-pressed]")?.removeAttribute("aria-pressed");
        button.setAttribute("aria-pressed", true);
        onChoose(slide, patch);
      };
      return button;
    }),
  );
}
