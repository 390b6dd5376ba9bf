// Shared by the two Python modules: a struct arrives as the bytes that native.py packed.
#pragma once

#include <cstring>
#include <stdexcept>
#include <string_view>

namespace lateops {

template <class Struct>
Struct unpack(std::string_view bytes) {
  if (bytes.size() != sizeof(Struct))
    throw std::invalid_argument("lateops: the compiled module is out of date; reinstall lateops");
  Struct value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

}  // namespace lateops
