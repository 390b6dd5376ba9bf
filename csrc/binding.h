// Shared by the two Python modules: a struct arrives as the bytes that native.py packed.
#pragma once

#include <cstring>
#include <stdexcept>
#include <string_view>
#include <type_traits>

#include "problem.h"

namespace lateops {

constexpr char kOutOfDate[] = "lateops: the compiled module is out of date; reinstall lateops";

template <class Struct>
Struct unpack(std::string_view bytes) {
  if (bytes.size() != sizeof(Struct)) throw std::invalid_argument(kOutOfDate);
  Struct value;
  std::memcpy(&value, bytes.data(), sizeof value);
  if constexpr (std::is_same_v<Struct, Problem>)
    if (value.layout != kLayout) throw std::invalid_argument(kOutOfDate);
  return value;
}

}  // namespace lateops
