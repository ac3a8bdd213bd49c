// Formatting of numbers, labels and times. Times are Unix timestamps in seconds.
export function formatNumber(value, significantDigits = 4) {
  if (value === null) return "–";
  const notation = value && (Math.abs(value) < 1e-6 || Math.abs(value) >= 1e12) ? "scientific" : "standard";
  return (value || 0).toLocaleString("en", { maximumSignificantDigits: significantDigits, notation });
}

export const formatCount = (value) => Math.round(value).toLocaleString("en");

export const formatPercent = (fraction, significantDigits = 2) => `${formatNumber(100 * fraction, significantDigits)}%`;

export const formatInterval = (bounds) => (bounds ? `95%: ${bounds.map((bound) => formatNumber(bound, 3)).join(" to ")}` : null);

export const joinClauses = (...clauses) => clauses.filter(Boolean).join("; ");

export const capitalizeText = (text) => text[0].toUpperCase() + text.slice(1);

// Formats the value of a state field, or an action label.
export function formatLabel(value, significantDigits = 6) {
  if (typeof value !== "number" || Number.isInteger(value)) return String(value);
  return String(Number(Math.abs(value) < 1000 ? value.toPrecision(significantDigits) : value.toFixed(2)));
}

export function formatAge(seconds) {
  const [unitSeconds, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([threshold]) => seconds >= threshold) ?? [1, "s"];
  return seconds < 2 ? "now" : `${Math.floor(seconds / unitSeconds)} ${unit} ago`;
}

export const formatDate = (time) => new Date(time * 1000).toLocaleDateString([], { day: "numeric", month: "short" });

export const formatTime = (time, timeStyle = "medium") =>
  new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23", timeStyle });
