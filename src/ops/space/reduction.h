// Reduces a lattice's basis to short vectors that are nearly orthogonal, by the algorithm of
// Lenstra, Lenstra and Lovász. jaxops15/_pairs/tree/reduction.py explains the constants.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <utility>

#include "ops/space/tree.h"

namespace jaxops {

template <class T>
class BasisReduction {
 public:
  // `given` is (d, d). Bit c of `periodic` says whether its row c is a lattice vector, unless that
  // is zero.
  BasisReduction(const T* given, int d, int64_t periodic) : given_(given), d_(d) {
    for (int c = 0; c < d; ++c) {
      const bool is_zero = std::all_of(given + c * d, given + (c + 1) * d, std::logical_not());
      if (periodic >> c & 1 && !is_zero) places_[count_++] = c;
      rows_[c].basis[c] = rows_[c].inverse[c] = 1;
      for (int a = 0; a < d; ++a) {
        rows_[c].vector[a] = given[c * d + a];
        scale_ = std::fmax(scale_, std::abs(given[c * d + a]));
      }
    }
    if (orthogonalise(); is_sheared()) reduce();
  }

  // Each is (d, d), and the vectors are basis times given.
  void store(T* vectors, int32_t* basis, int32_t* inverse) const {
    for (int c = 0; c < d_; ++c) {
      for (int a = 0; a < d_; ++a) {
        vectors[c * d_ + a] = rows_[c].vector[a];
        basis[c * d_ + a] = rows_[c].basis[a], inverse[a * d_ + c] = rows_[c].inverse[a];
      }
    }
  }

 private:
  static constexpr double kMostDefect = 1.5, kLeastSquaredSine = 0x1p-26;
  static constexpr double kMostOverlap = 0.51, kLeastGain = 0.99, kMostCoefficient = 0x1p24;
  static constexpr int kMostSteps = 4096;

  using Vector = std::array<double, kMostAxes>;
  struct Row {
    Vector vector, basis;
    std::array<uint32_t, kMostAxes> inverse;  // A column, modulo 2^32.
  };

  Row& row(int k) { return rows_[places_[k]]; }
  Vector scaled(int k) {
    Vector vector = row(k).vector;
    for (double& coordinate : vector) coordinate /= scale_;
    return vector;
  }
  static double dot(const Vector& a, const Vector& b) {
    double sum = 0;
    for (int c = 0; c < kMostAxes; ++c) sum += a[c] * b[c];
    return sum;
  }

  // By Gram and Schmidt.
  void orthogonalise() {
    Vector across[kMostAxes];
    for (int k = 0; k < count_; ++k) {
      across[k] = scaled(k);
      for (int j = 0; j < k; ++j) {
        overlaps_[k][j] = dot(across[k], across[j]) / heights_[j];
        for (int c = 0; c < d_; ++c) across[k][c] -= overlaps_[k][j] * across[j][c];
      }
      heights_[k] = dot(across[k], across[k]);
    }
  }

  // A singular basis is not.
  bool is_sheared() {
    double sines = 1;  // Squared.
    for (int k = 0; k < count_; ++k) {
      const Vector vector = scaled(k);
      double widest = 0;
      for (double coordinate : vector) widest = std::fmax(widest, std::abs(coordinate));
      if (!(heights_[k] > kLeastSquaredSine * widest * widest)) return false;
      sines *= heights_[k] / dot(vector, vector);
    }
    return sines * kMostDefect * kMostDefect < 1;
  }

  void reduce() {
    for (int k = 1, step = 0; k < count_ && step < kMostSteps; ++step, orthogonalise()) {
      int j = k - 1;
      while (j >= 0 && !(std::abs(overlaps_[k][j]) > kMostOverlap)) --j;
      const double overlap = overlaps_[k][k - 1];
      if (j >= 0) {
        if (!take_off(row(k), row(j), std::round(overlaps_[k][j]))) return;
      } else if (heights_[k] < (kLeastGain - overlap * overlap) * heights_[k - 1]) {
        std::swap(row(k), row(k - 1));
        k -= k > 1;
      } else {
        ++k;
      }
    }
  }

  // Returns whether the coefficients allow it.
  bool take_off(Row& own, Row& other, double times) const {
    Vector basis = own.basis;
    for (int a = 0; a < d_; ++a) {
      basis[a] -= times * other.basis[a];
      if (!(std::abs(basis[a]) <= kMostCoefficient)) return false;
    }
    own.basis = basis;
    for (int c = 0; c < d_; ++c) {
      own.vector[c] = coordinate(basis, c);
      other.inverse[c] += uint32_t(int32_t(times)) * own.inverse[c];
    }
    return true;
  }

  // A short vector is the difference of long ones, so this keeps what each operation rounds away.
  double coordinate(const Vector& basis, int c) const {
    double sum = 0, lost = 0;
    for (int a = 0; a < d_; ++a) {
      const double entry = given_[a * d_ + c], term = basis[a] * entry;
      const double total = sum + term, of_term = total - sum;
      lost += (sum - (total - of_term)) + (term - of_term) + std::fma(basis[a], entry, -term);
      sum = total;
    }
    return sum + lost;
  }

  const T* const given_;
  const int d_;
  int count_ = 0, places_[kMostAxes];  // Of the lattice's vectors among the rows.
  double scale_ = 0;                   // It keeps squares in range.
  Row rows_[kMostAxes] = {};
  // How many of the j-th orthogonal vector are in vector k, and the squared lengths of those.
  double overlaps_[kMostAxes][kMostAxes], heights_[kMostAxes];
};

}  // namespace jaxops
