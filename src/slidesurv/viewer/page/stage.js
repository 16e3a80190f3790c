// The zoomable slide. A point's longitude and latitude are its x and y in level-0 pixels, and at
// zoom 0 each of those takes one pixel of the page.

import { Overlay } from "./overlay.js";
import { byId } from "./text.js";

const PIXELS = { ...L.CRS.Simple, transformation: new L.Transformation(1, 0, 1, 0) };
const ZOOMS = { minZoom: -20, maxZoom: 6 };
const BAR_PX = 130;
const MPP_AT_1X = 10;

const boundsOf = ([left, top, right, bottom]) => L.latLngBounds([top, left], [bottom, right]);

class SlideTiles extends L.TileLayer {
  constructor(slide, { box, coarsest }) {
    // A dense screen gets the next finer tiles, at half their size.
    const finer = devicePixelRatio > 1.25 ? 1 : 0;
    super(`slides/${slide}/tiles/{power}/{x}/{y}`, {
      ...ZOOMS,
      power: ({ z }) => -z - finer,
      tileSize: 256 >> finer,
      minNativeZoom: -coarsest - finer,
      maxNativeZoom: 0 - finer,
      bounds: boundsOf(box),
      updateWhenZooming: false,
    });
  }
}

export class Stage {
  #options = { crs: PIXELS, ...ZOOMS, attributionControl: false, fadeAnimation: false };
  #map = L.map("view", { ...this.#options, zoomSnap: 0.25, trackResize: false });
  #overview = L.map("overview", { ...this.#options, zoomSnap: 0, zoomControl: false });
  #inSight = L.rectangle(boundsOf([0, 0, 1, 1]), { color: "#005a8e", weight: 2, interactive: false });
  #layers = [];
  #overlay = null;
  #marks = { hovered: L.layerGroup(), chosen: L.layerGroup() };
  #whole = null;
  #mpp = null;
  #opacity = 1;
  #target = null;
  #zooming = false;

  /** `onHover` gets the patch under the pointer or null, and the pointer's place on the stage. */
  constructor({ onHover, onLoading, onTileError }) {
    this.onLoading = onLoading;
    this.onTileError = onTileError;
    const map = this.#map.setView([0, 0], 0);
    Object.values(this.#marks).forEach((group) => group.addTo(map));
    map.on("move zoom resize", () => this.#follow());
    map.on("zoomanim zoomend", ({ type }) => (this.#zooming = type === "zoomanim"));
    // An outline that is drawn during a flight would swell with the picture.
    map.on("moveend", () => this.#outline("chosen", this.#target, 3));
    map.on("mousemove click", ({ latlng, containerPoint }) => {
      const patch = this.#overlay?.patchAt(latlng.lng, latlng.lat) ?? null;
      this.#outline("hovered", patch, 1);
      onHover(patch, containerPoint);
    });
    map.on("mouseout movestart", () => {
      this.#outline("hovered", null);
      onHover(null);
    });
    new ResizeObserver(() => map.invalidateSize()).observe(byId("view"));
    byId("fit").onclick = () => this.fit();

    const handlers = ["dragging", "touchZoom", "doubleClickZoom", "scrollWheelZoom", "boxZoom", "keyboard"];
    handlers.forEach((name) => this.#overview[name].disable());
    this.#inSight.addTo(this.#overview.setView([0, 0], 0));
    this.#overview.on("click", ({ latlng }) => map.panTo(latlng));
  }

  clear() {
    this.#layers.splice(0).forEach((layer) => layer.remove().off());
    Object.values(this.#marks).forEach((group) => group.clearLayers());
    this.#overlay = this.#whole = this.#mpp = this.#target = null;
    this.onLoading(false);
    this.#follow();
  }

  show(slide, { image, patches, mpp }, corners) {
    this.clear();
    byId("view").classList.toggle("blank", !image);
    if (!image && !patches) return;
    const all = boundsOf((image ?? patches).box);
    this.#whole = all;
    this.#mpp = mpp;
    const map = this.#map.invalidateSize();
    Object.assign(map.options, ZOOMS);
    const fitting = map.getBoundsZoom(all);
    Object.assign(map.options, { minZoom: Math.min(fitting - 1, 0), maxZoom: 2 });
    this.fit(false);
    // Leaflet ignores a new view while it animates a zoom, here of the last slide.
    if (this.#zooming) map.once("zoomend", () => this.fit(false));

    if (image) {
      const tiles = new SlideTiles(slide, image);
      tiles.on("loading load", ({ type }) => this.onLoading(type === "loading"));
      tiles.on("tileerror", ({ tile }) => this.onTileError(tile.src));
      this.#layers.push(tiles.addTo(map));
      byId("overview").hidden = false;
      this.#overview.invalidateSize().fitBounds(all, { animate: false });
      this.#layers.push(new SlideTiles(slide, image).addTo(this.#overview));
    }
    if (patches) {
      const options = { ...ZOOMS, bounds: boundsOf(patches.box), zIndex: 2, opacity: this.#opacity };
      this.#overlay = new Overlay(corners, patches.size, image ? Math.round(fitting) + 1 : Infinity, options);
      this.#layers.push(this.#overlay.addTo(map));
    }
    this.#follow();
  }

  paint(values, legend) {
    this.#overlay?.setValues(values, legend);
  }

  setOpacity(opacity) {
    this.#opacity = opacity;
    this.#overlay?.setOpacity(opacity);
  }

  fit(animate) {
    if (this.#whole) this.#map.fitBounds(this.#whole, { animate, padding: [12, 12] });
  }

  boxOf(patch) {
    return this.#overlay.boxOf(patch);
  }

  flyTo(patch) {
    if (!this.#overlay) return;
    const map = this.#map;
    const box = boundsOf(this.boxOf(patch));
    const zoom = Math.floor(map.getBoundsZoom(box.pad(0.15)));
    const animate = !matchMedia("(prefers-reduced-motion: reduce)").matches;
    this.#outline("chosen", null);
    this.#target = patch;
    map.flyTo(box.getCenter(), Math.min(zoom, 1), { duration: 0.9, animate });
  }

  #outline(kind, patch, weight) {
    const group = this.#marks[kind].clearLayers();
    if (patch === null) return;
    const style = { fill: false, interactive: false, className: kind };
    const box = boundsOf(this.boxOf(patch));
    group.addLayer(L.rectangle(box, { ...style, color: "#fff", weight: weight + 2 }));
    group.addLayer(L.rectangle(box, { ...style, color: "#111", weight }));
  }

  /** Keep the overview and the scale bar true to the view. */
  #follow() {
    const inSight = this.#map.getBounds();
    this.#inSight.setBounds(inSight);
    const hasImage = this.#layers[0] instanceof SlideTiles;
    byId("overview").hidden = !hasImage || inSight.contains(this.#whole.pad(-0.1));
    byId("scale").hidden = !this.#whole;

    const perPixel = (this.#mpp ?? 1) / 2 ** this.#map.getZoom();
    const decade = 10 ** Math.floor(Math.log10(perPixel * BAR_PX));
    const length = decade * [5, 2, 1].find((step) => step === 1 || step * decade <= perPixel * BAR_PX);
    const [count, unit] = !this.#mpp ? [length, "px"] : length < 1000 ? [length, "µm"] : [length / 1000, "mm"];
    byId("bar").style.width = `${length / perPixel}px`;
    byId("length").textContent = `${count.toLocaleString()} ${unit}`;
    const power = Number((MPP_AT_1X / perPixel).toPrecision(2));
    byId("power").textContent = this.#mpp ? `≈ ${power}×` : "scale unknown";
  }
}
