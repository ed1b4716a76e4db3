// The sweeps of one `parafac` fit. tdmer/ops/_twin_float.py defines the steps and their
// names, and parafac_state.h says what a Team is.
#pragma once

#include "parafac_solve.h"
#include "parafac_start.h"

namespace tdmer {
namespace {

constexpr int kFirstPasses = 20, kPasses = 5;
constexpr int kGuessSweeps = 5, kReplacements = 2;
constexpr float kFaintMisfit = 1e-6f;
constexpr float kRestartRidge = 0.02f, kLastRidge = 1e-6f, kSurprise = 0.01f;
constexpr float kLowRankMisfit = 0.1f, kWeakUse = 10, kWorthAnother = 0.98f;

template <class Team>
class Fit {
  using State = FitState<Team>;
  using Real = typename Team::Real;
  using Pack = typename Team::Pack;
  using Matrix = Rows<Real>;

 public:
  TDMER_STEP Fit(const Team& team, const ParafacParams& params, const ParafacPlan& plan)
      : s_(team, params.problem, plan), params_(params) {}

  TDMER_STEP void run(int64_t fit) {
    const int64_t number = fit / params_.restarts, restart = fit % params_.restarts;
    int values = 0;
    for (int n = 0; n < order(); ++n) values += s_.problem.sides[n];
    const FitStart<Team> start(s_);
    tensor_ = start.read(params_, number);
    const Real* const given = static_cast<const Real*>(params_.starts) +
                              number * params_.start_stride + restart * s_.rank() * values;
    const bool from_svd = s_.problem.from_svd && restart == 0;
    // A short first attempt guesses the hidden values, whose zeros distort the singular vectors.
    // If it leaves very little, a second one refines the guess for the faint components.
    const int third = params_.sweeps / 3,
              guess_sweeps = third < kGuessSweeps ? third : kGuessSweeps;
    bool is_guess = from_svd && s_.problem.is_masked && guess_sweeps > 0;
    bool is_new_start = true;
    for (int replaced = 0;;) {
      if (is_new_start) {
        start.take(given, values, 0, s_.rank());
        if (from_svd) start.take_singular_vectors(tensor_.total);
        if (sweeps_ > 0) start.clear_hidden();
      }
      const Real before = least_;
      const bool has_gained = attempt(is_guess ? guess_sweeps : params_.sweeps - sweeps_,
                                      restart ? kRestartRidge : params_.ridge);
      if (is_guess) {
        start.predict_hidden();
        is_guess = least_ < kFaintMisfit && sweeps_ == guess_sweeps;
        continue;
      }
      // A guess that is still the best point has yet to converge.
      const bool resumes_guess = is_new_start && !has_gained && sweeps_ < params_.sweeps;
      is_new_start = false;
      if (resumes_guess) continue;
      const bool may_gain = replaced == 0 || least_ < kWorthAnother * before;
      if (!from_svd || !may_gain || replaced == kReplacements || sweeps_ == params_.sweeps) break;
      const int weakest = find_weak_component();
      if (weakest < 0) break;
      start.take(given + (weakest + replaced++) % s_.rank() * values, values, weakest, 1);
    }
    write(fit, values);
  }

 private:
  TDMER_STEP int order() const { return s_.problem.order; }
  TDMER_STEP Real least_ridge() const { return State::kRounding * (8 + 2 * s_.rank()); }
  TDMER_STEP Real relative(Real squares) const {
    return tensor_.total > 0 ? squares / tensor_.total : squares;
  }

  // Sweeps from the current factors, and leaves the best point of all attempts so far. A misfit is
  // a squared relative error, and one that is NaN counts as a rise. Returns whether that point is
  // this attempt's.
  TDMER_STEP bool attempt(int limit, Real share) {
    // Below this, a misfit that is found as a difference of sums is mostly rounding.
    constexpr Real kClose = 4000 * State::kRounding;
    Real least = INFINITY, last = INFINITY, checked = INFINITY, best_ridge = 0, expected = 1;
    int sweep = 0, streak = 0;
    bool is_close = false, has_settled = false, is_last = false;
    bool has_best = false, best_has_lead = true;
    if (sweeps_ == 0) keep_best();
    TDMER_ROLLED
    for (int n = 0; n < order(); ++n) {
      s_.copy(s_.mode(n).factor, s_.mode(n).previous);
      s_.refresh(n);
    }
    while (true) {
      if (sweep > 0) expected = least < 1 ? least : 1;
      const Real ridge = is_last ? best_ridge : share * expected * tensor_.observed + least_ridge();
      const FitSolver<Team> solver(s_, ridge);
      const int passes = sweep ? kPasses : kFirstPasses;
      const bool uses_moments = s_.plan.has_moments && !is_close && !is_last;

      s_.expand_later_modes();
      Real explained = 0;
      if (uses_moments) {
        explained = project_by_moments(solver);
      } else if (!is_last || !best_has_lead) {
        explained = fit_lead(solver, passes);
      }
      const Real* const weights = s_.at(s_.plan.weights).data;
      const Real penalty = relative(ridge * State::dot(weights, weights, s_.rank()));
      Real misfit = relative(tensor_.total - explained) - penalty;
      is_close |= !(misfit >= kClose);
      if (is_close && uses_moments) continue;
      if (is_close || is_last) misfit = measure_misfit();
      if (is_last) {
        if (!best_has_lead) keep_best();
        least_ = misfit, sweeps_ += sweep;
        has_converged_ = has_settled || (has_converged_ && !has_best);
        return has_best;
      }

      // What too large a ridge takes from a large component would replace the small ones.
      if (sweep == 0 && misfit < kSurprise * expected && ridge > 2 * least_ridge()) {
        expected = misfit;
        continue;
      }

      if (misfit < least) least = misfit;
      if (misfit < least_) {
        least_ = misfit, best_ridge = ridge, has_best = true, best_has_lead = !uses_moments;
        keep_best();
      }
      if (sweep % kCheckInterval == 0 && params_.tolerance > 0) {
        has_settled = !(checked - least > params_.tolerance * least);
        checked = least;
      }
      if (has_settled || sweep == limit) {
        restore_best();
        is_last = true;
        continue;
      }

      if (!uses_moments) project();
      fit_short_modes(solver, passes);
      streak = misfit + penalty < last && sweep > 0 ? streak + 1 : 0;
      last = misfit + penalty;
      extrapolate(Real(streak) / (streak + 2));
      share = share * params_.ridge_decay > kLastRidge ? share * params_.ridge_decay : kLastRidge;
      ++sweep;
    }
  }

  // In a nearly low-rank fit, the component that would be missed least, if it explains little next
  // to what the fit leaves. It may have doubled another, or fitted noise. Otherwise -1.
  TDMER_STEP int find_weak_component() const {
    if (!(least_ < kLowRankMisfit)) return -1;
    TDMER_ROLLED
    for (int n = 0; n < order(); ++n) {
      const Matrix factor = s_.at(s_.mode(n).factor).first(s_.rank());
      s_.team.multiply_transposed(factor, factor, s_.at(s_.mode(n).gram));
    }
    const Matrix inverse = s_.at(s_.plan.inverse);
    s_.team.for_rows(inverse.count, inverse.size, [&](int r) {
      Team::each(inverse.stride, [&](int i) { inverse[r][i] = i == r; });
    });
    FitSolver<Team>(s_, least_ridge()).solve_shared(-1, inverse, inverse);
    int weakest = -1;
    Real least = kWeakUse * least_;
    TDMER_ROLLED
    for (int r = 0; r < s_.rank(); ++r) {
      const Real weight = s_.at(s_.plan.weights).data[r];
      const Real use = relative(weight * weight * tensor_.observed / inverse[r][r]);
      if (use < least) least = use, weakest = r;
    }
    s_.team.for_rows(0, 0, [](int) {});  // until every thread has read the weights
    return weakest;
  }

  TDMER_STEP void keep_best() const {
    s_.copy(s_.plan.weights, s_.plan.best_weights);
    TDMER_ROLLED
    for (int n = 0; n < order(); ++n) s_.copy(s_.mode(n).factor, s_.mode(n).best);
  }

  TDMER_STEP void restore_best() const {
    TDMER_ROLLED
    for (int n = 0; n < order(); ++n) {
      s_.copy(s_.mode(n).best, s_.mode(n).factor);
      s_.refresh(n);
    }
    s_.copy(s_.plan.best_weights, s_.plan.weights);
  }

  // Returns what the fit takes from x's sum of squares, less the ridge's penalty.
  TDMER_STEP Real fit_lead(const FitSolver<Team>& solver, int passes) const {
    const ModeBuffers& lead = s_.mode(0);
    const Matrix later = s_.at(lead.later), target = s_.at(lead.target);
    const int rank = s_.rank();
    TDMER_ROLLED
    for (int pairs = 0; pairs <= s_.problem.is_masked; ++pairs) {
      s_.team.multiply_transposed(pairs ? later.after(rank) : later.first(rank),
                                  s_.at(pairs ? s_.plan.mask : s_.plan.x),
                                  target.after(pairs * rank));
    }
    update(0, solver, s_.is_fixed(0) ? 0 : passes);
    const Matrix solved = s_.at(lead.solved), slope = s_.at(lead.slope);
    return sum_components(target.size, [&](int r) {
      return State::dot(solved[r], target[r], target.size) +
             State::dot(solved[r], slope[r], slope.count ? target.size : 0);
    });
  }

  TDMER_STEP void project() const {
    const Matrix factor = s_.at(s_.mode(0).factor), projected = s_.at(s_.mode(0).projected);
    const int rank = s_.rank();
    TDMER_ROLLED
    for (int pairs = 0; pairs <= s_.problem.is_masked; ++pairs) {
      s_.team.multiply(State::plain(pairs ? factor.after(rank) : factor.first(rank)),
                       s_.at(pairs ? s_.plan.mask : s_.plan.x), projected.after(pairs * rank));
    }
  }

  // fit_lead() and project() without the lead itself, which is the mixer times x'.
  TDMER_STEP Real project_by_moments(const FitSolver<Team>& solver) const {
    const ModeBuffers& lead = s_.mode(0);
    const Matrix later = s_.at(lead.later), mixer = s_.at(s_.plan.mixer);
    const Matrix projected = s_.at(lead.projected), gram = s_.at(lead.gram);
    Real* const weights = s_.at(s_.plan.weights).data;
    solver.solve(0, later, mixer);
    s_.team.multiply(State::plain(mixer), s_.at(s_.plan.moments), projected);
    s_.team.multiply_transposed(projected, mixer, gram);
    const Real explained = sum_components(later.size, [&](int r) {
      if (Team::is_first()) {
        weights[r] = State::can_normalise(gram[r][r]) ? State::root(gram[r][r]) : 0;
      }
      return State::dot(projected[r], later[r], later.size);
    });
    s_.team.for_rows(s_.rank(), later.size, [&](int r) {
      const Real gain = weights[r] > 0 ? 1 / weights[r] : 0;
      State::scale(projected[r], gain, projected[r], later.size);
      Team::along(gram.size, [&](int i) {
        const Pack others = Team::get(weights + i);
        Team::put(gram[r] + i, others > 0 ? Team::get(gram[r] + i) * gain / others : Pack{});
      });
    });
    return explained;
  }

  template <class Term>
  TDMER_STEP Real sum_components(int cost, Term term) const {
    Real* const sums = s_.at(s_.plan.component_sums).data;
    s_.team.for_rows(s_.rank(), cost, [&](int r) {
      const Real value = term(r);
      if (Team::is_first()) sums[r] = value;
    });
    return s_.total_of(s_.plan.component_sums);
  }

  TDMER_STEP Real measure_misfit() const {
    const ModeBuffers& lead = s_.mode(0);
    const Matrix factor = s_.at(lead.factor), weighted = s_.at(lead.solved);
    const Real* const weights = s_.at(s_.plan.weights).data;
    s_.team.for_rows(s_.rank(), factor.size,
                     [&](int r) { State::scale(factor[r], weights[r], weighted[r], factor.size); });
    s_.team.squared_residuals(State::transposed(weighted), s_.at(lead.later).first(s_.rank()),
                              s_.at(s_.plan.x), s_.at(s_.plan.mask), s_.at(s_.plan.row_sums).data);
    return relative(s_.total_of(s_.plan.row_sums));
  }

  // The product with the lead loses one mode at each step, until it is the last mode's target.
  TDMER_STEP void fit_short_modes(const FitSolver<Team>& solver, int passes) const {
    TDMER_ROLLED
    for (int n = 1; n < order(); ++n) {
      const ModeBuffers& mode = s_.mode(n);
      const Matrix projected = s_.at(s_.mode(n - 1).projected);
      const bool has_later = n + 1 < order();
      if (!s_.is_fixed(n)) {
        if (has_later) s_.team.contract_rest(projected, s_.at(mode.later), s_.at(mode.target));
        update(n, solver, passes);
      }
      if (has_later) s_.team.contract_first(projected, s_.at(mode.factor), s_.at(mode.projected));
    }
  }

  TDMER_STEP void update(int n, const FitSolver<Team>& solver, int passes) const {
    if (s_.is_fixed(n) || s_.is_non_negative(n)) {
      solver.descend(n, passes);
    } else {
      solver.solve(n, s_.at(s_.mode(n).target), s_.at(s_.mode(n).solved));
    }
    if (s_.is_fixed(n)) return;
    s_.take_solved(n, true);
    s_.refresh(n);
  }

  TDMER_STEP void extrapolate(Real momentum) const {
    TDMER_ROLLED
    for (int n = 1; n < order(); ++n) {
      if (s_.is_fixed(n)) continue;
      const ModeBuffers& mode = s_.mode(n);
      const Matrix factor = s_.at(mode.factor), previous = s_.at(mode.previous);
      const Matrix ahead = s_.at(mode.solved);
      const bool is_non_negative = s_.is_non_negative(n);
      s_.team.for_rows(s_.rank(), factor.size, [&](int r) {
        Team::along(factor.size, [&](int i) {
          const Pack fitted = Team::get(factor[r] + i);
          const Pack value = fitted + momentum * (fitted - Team::get(previous[r] + i));
          Team::put(ahead[r] + i, is_non_negative ? Team::positive(value) : value);
          Team::put(previous[r] + i, fitted);
        });
      });
      s_.take_solved(n, false);
      s_.refresh(n);
    }
  }

  TDMER_STEP void write(int64_t fit, int values) const {
    const int rank = s_.rank();
    s_.team.for_rows(rank, values, [&](int r) {
      Real* out = static_cast<Real*>(params_.factors) + (fit * rank + r) * values;
      for (int n = 0; n < order(); out += s_.problem.sides[n++]) {
        const Real* const row = s_.at(s_.mode(n).factor)[r];
        Team::each(s_.problem.sides[n], [&](int i) { out[i] = row[i]; });
      }
      if (!Team::is_first()) return;
      static_cast<Real*>(params_.weights)[fit * rank + r] = s_.at(s_.plan.weights).data[r];
      if (r > 0) return;
      const Real scale = tensor_.scale;
      static_cast<ParafacReport<Real>*>(params_.reports)[fit] = {
          scale > 0 ? State::root(least_) : scale, scale > 0 ? scale : 1, Real(sweeps_),
          Real(has_converged_)};
    });
  }

  const State s_;
  const ParafacParams& params_;
  TensorSummary<Real> tensor_ = {};
  Real least_ = INFINITY;  // the best point's misfit
  int sweeps_ = 0;
  bool has_converged_ = false;
};

}  // namespace
}  // namespace tdmer
