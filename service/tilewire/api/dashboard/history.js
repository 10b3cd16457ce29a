// Turns the service's running totals into readings: rates, quantiles and gauges, by label.

/** The result of one poll. A series' cells are its value, or a histogram's sum and then each bucket's count. */
class Totals {
  constructor({ time, families }) {
    Object.assign(this, { time, families });
  }

  /** Sum the series that `where` accepts, grouped by the label `by`. */
  sumCells(name, by, where = () => true) {
    const family = this.families[`tilewire_${name}`];
    const groups = new Map();
    for (const [values, cells] of family.series) {
      const labels = Object.fromEntries(family.labels.map((label, i) => [label, values[i]]));
      if (!where(labels)) continue;
      const key = labels[by] ?? "all";
      groups.set(key, cells.map((cell, i) => cell + (groups.get(key)?.[i] ?? 0)));
    }
    return groups;
  }

  getGauge(name, by, where) {
    return mapValues(this.sumCells(name, by, where), ([value]) => value);
  }

  get requests() {
    return this.getGauge("requests_total").all ?? 0;
  }

  /** A string that changes whenever a worker starts or stops. */
  get workers() {
    return JSON.stringify([this.getGauge("worker_up", "worker"), this.getGauge("restarts_total")]);
  }
}

/** Statistics over consecutive polls, for one operation or all. Each method returns values keyed by label value. */
class Interval {
  constructor(polls, op) {
    Object.assign(this, { polls, before: polls[0], after: polls.at(-1), op });
  }

  /** The mean of a gauge that changes with every request, for which a single sample is too noisy. */
  averageGauge(name, by) {
    const samples = this.polls.map((totals) => totals.getGauge(name, by));
    return mapValues(Object.entries(samples.at(-1)), (_, key) => sum(samples.map((s) => s[key] ?? 0)) / samples.length);
  }

  getIncrease(name, by, where = () => true) {
    const matches = (labels) => where(labels) && (!this.op || labels.op === this.op);
    const before = this.before.sumCells(name, by, matches);
    const subtract = ([key, cells]) => [key, cells.map((cell, i) => cell - (before.get(key)?.[i] ?? 0))];
    return new Map([...this.after.sumCells(name, by, matches)].map(subtract));
  }

  getRate(name, by, where) {
    return mapValues(this.getIncrease(name, by, where), ([amount]) => amount / (this.after.time - this.before.time));
  }

  /** The rate per second of kernel time, not per second of wall-clock time. */
  getKernelRate(name) {
    const seconds = this.getRate("kernel_seconds_total", "op");
    return mapValues(Object.entries(this.getRate(name, "op")), (amount, op) => amount / seconds[op] || NaN);
  }

  getMean(name, by) {
    return mapValues(this.getIncrease(name, by), ([total, ...counts]) => total / sum(counts));
  }

  /** As Prometheus estimates it: samples lie evenly within a bucket, and those past the last lie on its bound. */
  getQuantile(fraction, name, by) {
    const bounds = [0, ...this.after.families[`tilewire_${name}`].buckets];
    return mapValues(this.getIncrease(name, by), ([, ...counts]) => {
      let rank = fraction * sum(counts);
      for (const [i, count] of counts.entries()) {
        if (count && rank <= count) return bounds[i] + ((bounds[i + 1] ?? bounds[i]) - bounds[i]) * (rank / count);
        rank -= count;
      }
      return NaN;
    });
  }
}

function sum(numbers) {
  return numbers.reduce((a, b) => a + b, 0);
}

function mapValues(entries, transform) {
  return Object.fromEntries([...entries].map(([key, value]) => [key, transform(value, key)]));
}
