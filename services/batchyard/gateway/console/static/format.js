// Formats numbers, durations and sizes for people to read.

const NONE = "–";
const digits = (most) => new Intl.NumberFormat("en", { maximumFractionDigits: most }).format;
const [whole, tenths, hundredths] = [digits(0), digits(1), digits(2)];

export const number = (value) => (value < 10 ? tenths(value) : whole(value));

export const count = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = (part, total = 1) => `${total ? (100 * part) / total : 0}%`;

/** Formats a share from 0 to 1 for reading, whereas `percent` gives a CSS length. */
export const share = (value) => (value === null ? NONE : `${hundredths(100 * value)}%`);

export function duration(ms) {
  if (ms === null) return NONE;
  return ms < 999.5 ? `${number(ms)}\u00a0ms` : `${number(ms / 1000)}\u00a0s`;
}

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${number(value / 1024 ** power)}\u00a0${units[power]}`;
}
