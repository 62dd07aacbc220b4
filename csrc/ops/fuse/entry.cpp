#include "ops/fuse/entry.h"

#include "ops/patch/routes/writes.h"

namespace gradops::ops::fuse {

Entry::Entry(const c10::OperatorHandle& op) : translation(translation_of(op)), is_spelling(fuse::is_spelling(op)) {
  const std::string& full_name = op.operator_name().name;
  const bool is_known = full_name.starts_with("aten::") || full_name.starts_with("gradops::");
  name = is_known ? full_name.substr(full_name.find("::") + 2) : full_name;
  is_graph = full_name == "gradops::_graph";
  // The first two come before `x.data = y` and x.numpy(). FSDP calls an op of the profiler before it frees a weight.
  settles =
      !is_known || name == "_has_compatible_shallow_copy_type" || name == "resolve_conj" || name == "record_stream";
  reads_only_shapes = name.ends_with("_like") || name.starts_with("new_") || name == "result_type";
  const auto has = [&](const char* part) { return name.find(part) != name.npos; };
  may_continue = !(has("mm") || has("matmul") || has("linear") || has("conv") || has("einsum") || has("attention") ||
                   has("_norm"));
  // The collectives do not declare their writes.
  for (const c10::Argument& x : op.schema().arguments())
    writes.push_back(patch::is_written(x) || (!is_known && name.ends_with("_")));
}

// Other libraries' ops may be removed, and their handles then reused.
const Entry& entry_of(const c10::OperatorHandle& op) {
  thread_local std::unordered_map<c10::OperatorHandle, std::pair<c10::OperatorName, Entry>> entries;
  auto found = entries.find(op);
  const bool is_stale = found != entries.end() && found->second.second.settles &&
                        (found->second.first != op.operator_name() ||
                         found->second.second.writes.size() != op.schema().arguments().size());
  if (found == entries.end() || is_stale)
    found = entries.insert_or_assign(op, std::pair(op.operator_name(), Entry(op))).first;
  return found->second.second;
}

}  // namespace gradops::ops::fuse
