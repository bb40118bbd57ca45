// The Shannon criterion of one class (eq 7-11 and 16-19) and its gradient.
#pragma once

#include <cmath>

namespace rck {
namespace {

struct Criterion {
  double value;
  double gradient[4];  // of TP, FP, FN and TN
};

inline Criterion criterion(double tp, double fp, double fn, double tn, bool straight_through) {
  constexpr double kEpsilon = 1e-6;
  struct Decision {
    double entropy, by_right, by_wrong;
  };
  const auto decision = [straight_through](double right, double wrong) {
    right += kEpsilon, wrong += kEpsilon;
    const bool right_clamped = right < 0.5, wrong_clamped = wrong > 0.5;  // a NaN is neither
    if (right_clamped) right = 0.5;
    if (wrong_clamped) wrong = 0.5;
    const double per_sum = 1 / (right + wrong), a = right * per_sum, b = wrong * per_sum;
    const double log_a = std::log2(a), log_b = std::log2(b), slope = 0.5 * (log_a - log_b) * per_sum;
    return Decision{0.5 * (a * log_a + b * log_b), slope * b * (straight_through || !right_clamped),
                    -slope * a * (straight_through || !wrong_clamped)};
  };
  const double per_positive = 1 / (tp + fn + kEpsilon), per_negative = 1 / (fp + tn + kEpsilon);
  const double d1 = tp * per_positive, alpha = fn * per_positive, d2 = tn * per_negative, beta = fp * per_negative;
  const Decision yes = decision(d1, beta), no = decision(d2, alpha);
  const double positives = yes.by_right * d1 + no.by_wrong * alpha, negatives = no.by_right * d2 + yes.by_wrong * beta;
  return {1 + yes.entropy + no.entropy,
          {(yes.by_right - positives) * per_positive, (yes.by_wrong - negatives) * per_negative,
           (no.by_wrong - positives) * per_positive, (no.by_right - negatives) * per_negative}};
}

}  // namespace
}  // namespace rck
