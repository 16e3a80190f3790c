// A value for each patch, painted on canvases that share the image tiles' grid.

const SIDE = 256;
/** Patches larger than this on screen get a frame in place of a fill, so that cells show. */
const FRAMED_FROM_PX = 160;
const FRAME_PX = 5;

export function colourOf({ low, high, colours }, value) {
  const place = Math.min(Math.max((value - low) / (high - low), 0), 1);
  return colours[Math.round(place * (colours.length - 1))];
}

const sums = new Float32Array(SIDE * SIDE);
const counts = new Uint32Array(SIDE * SIDE);

export class Overlay extends L.GridLayer {
  #canvases = new Map();
  #corners;
  #size;
  #framedFromZoom;
  #values = null;
  #legend = null;

  /** `corners` holds x and y of each patch in turn. Below `framedFromZoom`, patches are filled. */
  constructor(corners, size, framedFromZoom, options) {
    super({ tileSize: SIDE, updateWhenZooming: false, ...options });
    this.#corners = corners;
    this.#size = size;
    this.#framedFromZoom = framedFromZoom;
    this.on("tileunload", ({ tile }) => this.#canvases.delete(tile));
  }

  setValues(values, legend) {
    this.#values = values;
    this.#legend = legend;
    this.#canvases.forEach((place, canvas) => this.#paint(canvas, place));
  }

  createTile(place) {
    const canvas = Object.assign(document.createElement("canvas"), { width: SIDE, height: SIDE });
    this.#canvases.set(canvas, place);
    this.#paint(canvas, place);
    return canvas;
  }

  boxOf(patch) {
    const [x, y] = this.#corners.subarray(2 * patch);
    return [x, y, x + this.#size[0], y + this.#size[1]];
  }

  /** The patch that covers a point or, where patches overlap, the one centred nearest. */
  patchAt(x, y) {
    const [width, height] = this.#size;
    let found = null;
    let nearest = Infinity;
    for (let at = 0; at < this.#corners.length; at += 2) {
      const across = x - this.#corners[at];
      const down = y - this.#corners[at + 1];
      if (across < 0 || across >= width || down < 0 || down >= height) continue;
      const distance = Math.hypot(across - width / 2, down - height / 2);
      if (distance < nearest) [found, nearest] = [at / 2, distance];
    }
    return found;
  }

  /** Each pixel shows the mean of the patches on it, which are several when they are tiny. */
  #paint(canvas, { x: column, y: row, z: zoom }) {
    const context = canvas.getContext("2d");
    if (!this.#values) return context.clearRect(0, 0, SIDE, SIDE);
    const corners = this.#corners;
    const scale = 2 ** zoom;
    const width = this.#size[0] * scale;
    const height = this.#size[1] * scale;
    const frame = zoom >= this.#framedFromZoom && width > FRAMED_FROM_PX ? FRAME_PX : Infinity;
    sums.fill(0);
    counts.fill(0);
    for (let patch = 0; patch < this.#values.length; patch++) {
      const x = corners[2 * patch] * scale - column * SIDE;
      const y = corners[2 * patch + 1] * scale - row * SIDE;
      if (x > SIDE || y > SIDE || x + width < -1 || y + height < -1) continue;
      const left = width < 1 ? Math.floor(x + width / 2) : Math.round(x);
      const top = height < 1 ? Math.floor(y + height / 2) : Math.round(y);
      const right = width < 1 ? left + 1 : Math.round(x + width);
      const bottom = height < 1 ? top + 1 : Math.round(y + height);
      for (let down = Math.max(top, 0); down < Math.min(bottom, SIDE); down++) {
        const inner = down - top >= frame && bottom - down > frame;
        for (let across = Math.max(left, 0); across < Math.min(right, SIDE); across++) {
          if (inner && across - left >= frame && right - across > frame) continue;
          sums[down * SIDE + across] += this.#values[patch];
          counts[down * SIDE + across]++;
        }
      }
    }
    const image = context.createImageData(SIDE, SIDE);
    const bytes = image.data;
    for (let pixel = 0; pixel < counts.length; pixel++) {
      if (!counts[pixel]) continue;
      const colour = colourOf(this.#legend, sums[pixel] / counts[pixel]);
      for (let channel = 0; channel < 3; channel++) bytes[4 * pixel + channel] = colour[channel];
      bytes[4 * pixel + 3] = 255;
    }
    context.putImageData(image, 0, 0);
  }
}
