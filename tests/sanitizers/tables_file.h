// SparseTucker's tables, as fuzz.py writes them.
#pragma once

#include <fstream>
#include <memory>
#include <stdexcept>

#include "sparse_format.h"

inline std::unique_ptr<tdmer::sparse::Tables> read_tables(const char* path) {
  auto tables = std::make_unique<tdmer::sparse::Tables>();
  if (!std::ifstream(path, std::ios::binary)
           .read(reinterpret_cast<char*>(tables.get()), sizeof *tables)) {
    throw std::runtime_error("the tables cannot be read");
  }
  return tables;
}
