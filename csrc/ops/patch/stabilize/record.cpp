#include "ops/patch/stabilize/record.h"

#include <ATen/SavedTensorHooks.h>

#include "ops/autograd/modes.h"
#include "ops/core/call.h"
#include "ops/patch/stabilize/python.h"
#include "ops/patch/stabilize/readings.h"
#include "ops/singular/node_kinds.h"

namespace gradops::ops::stabilize {
namespace {

// A record lets go of its operands once so much has been recorded after it. A call counts 1, and a held tensor more by
// its size: at most 288 KiB of small ones, which leaves the cache to the model, or six large ones, or three of 32 MiB.
// The count must not depend on what else is alive, or a checkpoint would compute another formula the second time.
constexpr uint64_t kLifetime = 72;
uint64_t weight_of(size_t bytes) { return bytes < 32 << 20 ? std::min<size_t>(bytes / 4096, 11) : 23; }

struct Recent {
  struct Entry {
    c10::weak_intrusive_ptr<Record> record{RecordPointer()};
    uint64_t time = 0;
  };
  Entry& at(uint64_t k) { return entries[k % std::size(entries)]; }
  void release_expired() {
    for (; first < end && at(first).time + kLifetime <= now; ++first) {
      const RecordPointer old = std::exchange(at(first), {}).record.lock();
      if (!old) continue;
      for (Operand& operand : old->operands) operand.held.release();
      old->result.release(), old->recovered.reset();
    }
  }

  Entry entries[128];
  uint64_t first = 0, end = 0, now = 0;
};
thread_local Recent recent;

size_t count_saving_hooks() {
  return at::SavedTensorDefaultHooks::get_hooks() ? at::SavedTensorDefaultHooks::get_tls_state().stack.size() : 0;
}

bool has_own_memory(const Tensor& x) {
  return !is_wrapped(x) && x.has_storage() && !x.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

bool have_same_place(const Tensor& a, const Tensor& b) {
  const auto is_same = [](const c10::SymInt& i, const c10::SymInt& j) {
    return TORCH_STATICALLY_KNOWN_TRUE(i.sym_eq(j));
  };
  return a.is_view() && b.is_view() && a._base().is_same(b._base()) && a.dtype() == b.dtype() &&
         std::ranges::equal(a.sym_sizes(), b.sym_sizes(), is_same) &&
         std::ranges::equal(a.sym_strides(), b.sym_strides(), is_same) &&
         is_same(a.sym_storage_offset(), b.sym_storage_offset()) && has_tangent(a) == has_tangent(b) &&
         (!has_tangent(a) || have_same_place(a._fw_grad(kLevel), b._fw_grad(kLevel)));
}

// Whether two views of the same place get their gradients from the same tensor, through torch's own nodes.
bool have_same_history(Edge a, Edge b) {
  for (int depth = 0; depth < 8 && !(a == b); ++depth) {
    for (Edge* x : {&a, &b}) {
      if (!x->is_valid() || singular::kind_of(*x->function) != singular::NodeKind::kMove) return false;
      *x = Edge(x->function->next_edge(0));
    }
  }
  return a == b;
}

}  // namespace

Held::Held(const Tensor& x) : parts_(new Parts{x.unsafeGetTensorImpl()->version_counter()}) {
  Parts& own = *parts_;
  // A compiler's tensors have no memory.
  own.bytes = x.key_set().has(c10::DispatchKey::Python) || x.unsafeGetTensorImpl()->has_symbolic_sizes_strides()
                  ? 1
                  : x.numel() * x.element_size();
  if (is_recorded(x)) edge = torch::autograd::impl::gradient_edge(x);
  if (own.counter.enabled()) own.version = own.counter.current_version();
  if (!has_own_memory(x) || has_tangent(x) || c10::impl::dispatch_mode_enabled() || is_within_transform()) {
    own.whole = x;
    return;
  }
  own.storage = x.storage(), own.offset = x.storage_offset(), own.type = x.dtype();
  own.shape = x.unsafeGetTensorImpl()->sizes_and_strides();
  own.fingerprint = own.first_bytes();
}

// A fused optimiser counts no version, and what it changes may have overflowed before and after.
uint64_t Held::Parts::first_bytes() const {
  const size_t first = offset * type.itemsize();
  uint64_t bits = 0;
  if (storage.device_type() == at::kCPU && first + type.itemsize() <= storage.nbytes())
    std::memcpy(&bits, static_cast<const char*>(storage.data()) + first, type.itemsize());
  return bits;
}

bool Held::is_intact() const {
  if (!parts_) return false;
  Parts& own = *parts_;
  if (own.counter.enabled() && own.counter.current_version() != own.version) return false;
  if (own.whole.defined()) return has_memory(own.whole) && (!edge.is_valid() || own.whole.requires_grad());
  int64_t end = own.offset + 1;
  for (size_t d = 0; d < own.shape.size(); ++d) end += (own.shape.size_at(d) - 1) * own.shape.stride_at(d);
  return own.first_bytes() == own.fingerprint && (own.bytes == 0 || end * own.type.itemsize() <= own.storage.nbytes());
}

Tensor Held::tensor() const {
  Parts& own = *parts_;
  if (own.whole.defined()) return own.whole;
  const c10::DispatchKey key = c10::computeDispatchKey(own.type.toScalarType(), at::kStrided, own.storage.device());
  Tensor x = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(own.storage), c10::DispatchKeySet(key), own.type);
  x.unsafeGetTensorImpl()->set_sizes_and_strides(own.shape.sizes_arrayref(), own.shape.strides_arrayref(), own.offset);
  if (own.counter.enabled() && !x.is_inference()) x.unsafeGetTensorImpl()->set_version_counter(own.counter);
  if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(x, edge);
  return x;
}

bool Held::is_private() const {
  return parts_->is_private |= parts_->storage && parts_->storage.unique() && parts_->storage.resizable();
}

Tensor Held::private_tensor() const {
  Parts& own = *parts_;
  if (own.whole.defined()) return is_plain(own.whole) ? copy_without_node(own.whole) : own.whole.clone();
  if (is_private()) return tensor();
  if (!is_plain(tensor())) return tensor().clone();
  if (!own.copy.defined()) own.copy = copy_without_node(tensor());
  return own.copy;
}

bool Held::is_same(const Held& other) const {
  if (!parts_ || !other.parts_) return false;
  const Parts &a = *parts_, &b = *other.parts_;
  if (a.version != b.version || a.fingerprint != b.fingerprint || !have_same_history(edge, other.edge)) return false;
  if (a.whole.defined() || b.whole.defined())
    return a.whole.is_same(b.whole) || (a.whole.defined() && b.whole.defined() && have_same_place(a.whole, b.whole));
  return a.storage.is_alias_of(b.storage) && a.offset == b.offset && a.type == b.type &&
         a.shape.sizes_arrayref() == b.shape.sizes_arrayref() &&
         a.shape.strides_arrayref() == b.shape.strides_arrayref();
}

bool Held::shares(const c10::StorageImpl* storage) const {
  if (!parts_) return false;
  const Tensor& whole = parts_->whole;
  return (whole.defined() && has_own_memory(whole) ? whole.storage() : parts_->storage).unsafeGetStorageImpl() ==
         storage;
}

Record::Record(const c10::OperatorHandle& op, const Reading& reading, bool is_direct)
    : op(op), reading(&reading), is_direct(is_direct) {
  if (is_direct) ++direct_records;
}

void Record::release_resources() {
  operands.clear(), arguments.clear(), edge = {}, result = {}, recovered.reset();
  if (std::exchange(is_direct, false)) --direct_records;
}

// A shallow copy that is made outside any op is `.data`.
c10::intrusive_ptr<c10::BackendMeta> Record::clone(const c10::intrusive_ptr<BackendMeta>&) const {
  if (!is_busy && !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality)) is_exposed_ = true;
  return {};
}

bool Record::is_alive() const { return born + kLifetime > recent.now || born == ~uint64_t{0}; }

bool Record::has_saved() const {
  const auto needs_gradient = [](const Operand& x) { return x.held.edge.is_valid(); };
  return reading->saves && (is_last ? std::ranges::any_of(operands, needs_gradient) : edge.is_valid());
}

void Record::describe(const Tensor& x) {
  Recent& own = recent;
  counter_ = x.unsafeGetTensorImpl()->version_counter();
  if (counter_.enabled()) version_ = counter_.current_version();
  required_grad_ = x.requires_grad(), had_grad_mode_ = at::GradMode::is_enabled();
  if (required_grad_) edge = Edge(x.grad_fn(), x.output_nr());
  if (has_own_memory(x)) storage_ = x.storage().unsafeGetStorageImpl();
  if (is_on_gpu(x) && reading->inverse && required_grad_ && is_plain(x) && !has_tangent(x)) result = Held(x);
  type = x.scalar_type(), thread_ = &own, saving_hooks_ = count_saving_hooks();
  RecordPointer self = RecordPointer::reclaim_copy(this);

  uint64_t weight = 1;
  for (const Operand& operand : operands) {
    weight += weight_of(operand.held.bytes());
    born = std::min(born, operand.held.bytes() ? own.now : operand.origin ? operand.origin->born : born);
  }
  own.at(own.end++) = {c10::weak_intrusive_ptr<Record>(self), own.now};
  own.now += std::min(weight, kLifetime - 1);
  own.release_expired();
  x.unsafeGetTensorImpl()->set_backend_meta(std::move(self));
}

// Records do not enter a checkpoint, which adds saved-tensor hooks: it may recompute from copies, which have none.
// NumPy takes away the right to resize a storage that it shares.
Record* record_of(const Tensor& x) {
  c10::BackendMeta* found = x.unsafeGetTensorImpl()->get_backend_meta();
  if (!found || !is_a<Record>(*found)) return nullptr;
  Record& record = static_cast<Record&>(*found);
  const bool holds =
      record.thread_ == &recent && !record.was_overwritten() && record.is_alive() &&
      x.requires_grad() == record.required_grad_ && x.grad_fn() == record.edge.function &&
      at::GradMode::is_enabled() == record.had_grad_mode_ && count_saving_hooks() <= record.saving_hooks_ &&
      (!record.storage_ || (x.storage().unsafeGetStorageImpl() == record.storage_ && x.storage().resizable()));
  return holds ? &record : nullptr;
}

void release_records() {
  if (recent.first < recent.end) recent.now += kLifetime, recent.release_expired();
}

void note_write(const Tensor& x) {
  if (!x.defined() || !has_own_memory(x)) return;
  const c10::StorageImpl* storage = x.storage().unsafeGetStorageImpl();
  for (uint64_t k = recent.first; k < recent.end; ++k) {
    const RecordPointer record = recent.at(k).record.lock();
    if (!record) continue;
    record->is_exposed_ |= record->storage_ == storage;
    for (Operand& operand : record->operands) {
      if (operand.held.shares(storage)) operand.held.release();
    }
  }
}

}  // namespace gradops::ops::stabilize
