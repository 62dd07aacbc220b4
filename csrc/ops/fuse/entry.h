// What fuse and the loops know of each op that they meet.
#pragma once

#include "ops/fuse/translations.h"

namespace gradops::ops::fuse {

struct Entry {
  explicit Entry(const c10::OperatorHandle& op);

  std::optional<Translation> translation;
  bool is_spelling, is_graph, settles, reads_only_shapes;
  bool may_continue;  // a formula that the patch knows, as indexing may
  std::string name;
  std::vector<bool> writes;  // to each argument
};

const Entry& entry_of(const c10::OperatorHandle& op);

}  // namespace gradops::ops::fuse
