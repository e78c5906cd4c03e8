// The queue of negatives: `plain_exchange` of cibext/ops/queue.py, which gives the reasons. One team does all of it.
//
// Each thread owns some columns, and walks down the queue three times: for the line through the rows, for their scatter
// around it, and to move them along it to today while it makes room for the new ones.
#pragma once

#include <math.h>

#include "common/gaussian.h"

namespace cib {

// One for each row of CriticRows::rows_l. The back end fills in `size`.
struct QueueRow {
  int64_t call;
  float size;         // the squared norm
  float age, offset;  // in calls; the second from the mean age. Both are 0 for a row that is not used.
  int32_t newcomer;   // in place k: the k-th of the samples that join
};

// `Columns` has a type V of one or more floats, each(width, body(d, lanes)) over this thread's columns, load and store,
// the sum of a V's lanes, and sync(), after which the threads see what the others wrote.
template <class Columns, class Team>
CIB_INLINE void exchange_with_queue(const CriticRows& a, QueueRow* samples, Team& team) {
  using V = typename Columns::V;
  constexpr double kOutlier = 100, kMostLeverage = 0.4999, kSignificant = 2, kMemory = 4;
  constexpr int kInFlight = 8;
  const int64_t batch = a.mean_l.rows, length = a.queue.rows, width = a.queue.width;
  QueueRow* const rows = samples + batch;
  bool* const used = elements<bool>(a.mask) + batch;
  float *const queue = elements<float>(a.queue), *const fresh = elements<float>(a.rows_l);
  const auto each_below = [&](int64_t end, auto f) {
    for (int64_t j = team.index(); j < end; j += team.size()) f(j);
  };
  const auto joins = [&](int64_t i) { return is_real(a.paired, 0, i) && isfinite(samples[i].size); };

  double latest = 0, logs = 0, sized = 0, joining = 0;
  each_below(batch + length, [&](int64_t j) {
    const int64_t call = samples[j].call = j < batch ? 0 : elements<int64_t>(a.calls)[j - batch];
    const bool real = j < batch ? joins(j) : call > 0;
    latest = fmax(latest, double(call)), joining += real && j < batch;
    if (real && samples[j].size > 0) logs += logf(samples[j].size), ++sized;
  });
  latest = team.max(latest), logs = team.sum(logs), sized = team.sum(sized);
  const int64_t newcomers = int64_t(team.sum(joining)), moved = least(newcomers, length);
  const double largest = kOutlier * expf(float(logs / fmax(sized, 1.0)));
  if (team.index() == 0) {
    for (int64_t i = 0, k = 0; i < batch; ++i) {
      if (joins(i)) samples[k++].newcomer = int32_t(i);
    }
  }
  Columns::sync();

  double count = 0, centre = 0, spread = 0, oldest = 1;
  each_below(length, [&](int64_t j) {
    used[j] = rows[j].call > 0 && rows[j].size <= largest;
    rows[j].age = used[j] ? float(latest + 1 - double(rows[j].call)) : 0;
    count += used[j], centre += rows[j].age, oldest = fmax(oldest, double(rows[j].age));
    elements<int64_t>(a.calls)[j] = j + moved < length ? rows[j + moved].call : int64_t(latest) + 1;
  });
  count = fmax(team.sum(count), 1.0), centre = team.sum(centre) / count, oldest = team.max(oldest);
  each_below(length, [&](int64_t j) {
    rows[j].offset = used[j] ? float(rows[j].age - centre) : 0;
    spread += double(rows[j].offset) * rows[j].offset;
  });
  spread = team.sum(spread);
  const bool fits = centre * centre < (kMostLeverage - 1 / count) * spread;
  Columns::sync();

  // Calls f(j, row j's numbers) in order. The loads run ahead of f, which may overwrite the rows up to j.
  const auto walk = [&](int64_t d, auto lanes, auto f) {
    for (int64_t first = 0; first < length; first += kInFlight) {
      V x[kInFlight];
      CIB_UNROLL
      for (int k = 0; k < kInFlight; ++k) x[k] = Columns::load(queue + least(first + k, length - 1) * width + d, lanes);
      CIB_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        if (first + k < length) f(first + k, x[k]);
      }
    }
  };
  // The first row of the output holds each column's fitted slope, until the last walk.
  float *const negatives = fresh + batch * width, *const drift = elements<float>(a.drift);
  double surprise = 0, scatter = 0;
  Columns::each(fits ? width : 0, [&](int64_t d, auto lanes) {
    V mean{}, slope{}, squares{};
    walk(d, lanes, [&](int64_t j, V x) {
      if (used[j]) mean += x, slope += rows[j].offset * x;
    });
    mean *= float(1 / count), slope *= float(1 / spread);
    walk(d, lanes, [&](int64_t j, V x) {
      const V rest = x - mean - rows[j].offset * slope;
      if (used[j]) squares += rest * rest;
    });
    const V news = slope - Columns::load(drift + d, lanes);
    Columns::store(negatives + d, news, lanes);
    surprise += Columns::total(news * news), scatter += Columns::total(squares);
  });
  surprise = team.sum(surprise) * spread * (count - 2), scatter = team.sum(scatter);
  const float trust = surprise > kSignificant * scatter ? float(1 - kSignificant * scatter / surprise) : 0;

  Columns::each(width, [&](int64_t d, auto lanes) {
    const V known = Columns::load(drift + d, lanes), news = fits ? Columns::load(negatives + d, lanes) : V{};
    const V slope = known + trust * news;
    Columns::store(drift + d, known + float(moved ? 1 / (kMemory * oldest) : 0) * news, lanes);
    walk(d, lanes, [&](int64_t j, V x) {
      Columns::store(negatives + j * width + d, used[j] ? x - rows[j].age * slope : V{}, lanes);
      if (j >= moved) Columns::store(queue + (j - moved) * width + d, x, lanes);
    });
    for (int64_t k = 1; k <= moved; ++k) {
      const V x = Columns::load(fresh + samples[newcomers - k].newcomer * width + d, lanes);
      Columns::store(queue + (length - k) * width + d, x, lanes);
    }
  });
}

}  // namespace cib
