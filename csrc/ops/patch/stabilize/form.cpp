#include "ops/patch/stabilize/form.h"

#include <atomic>
#include <mutex>
#include <thread>

#include "ops/autograd/modes.h"

namespace gradops::ops::stabilize {
namespace {

uint64_t next_serial() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

// A tensor's forms, kept in its BackendMeta. torch reserves that for other devices: the CPU and CUDA leave it empty.
struct Attachment final : c10::BackendMeta {
  ~Attachment() override {
    if (mark) mark->note_death();
  }
  void release_resources() override { forms.clear(); }  // a weak reference may delay the destructor

  // A shallow copy made outside any op is `.data`. Writes through that do not bump the version counter.
  c10::intrusive_ptr<BackendMeta> clone(const c10::intrusive_ptr<BackendMeta>&) const override {
    if (mark && !is_busy && !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality))
      mark->is_exposed = true;
    return {};
  }

  const uint64_t serial = next_serial();
  NodePointer<torch::autograd::Node> node;  // keeps the mark's node alive if the tensor drops it first
  std::shared_ptr<Mark> mark;
  Forms forms;
  int depth = 0;
  std::optional<std::thread::id> only_for;  // if set, only this thread may use the forms, since it may clear them
  std::optional<TensorIdentity> multiple;
  int64_t version_as_multiple = 0;
};

Attachment* attachment_of(const Tensor& x) {
  c10::BackendMeta* found = x.unsafeGetTensorImpl()->get_backend_meta();
  return found && typeid(*found) == typeid(Attachment) ? static_cast<Attachment*>(found) : nullptr;
}

// Takes a lock, since threads may share a weight.
Attachment& attach_to(const Tensor& x) {
  if (Attachment* found = attachment_of(x)) return *found;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (!attachment_of(x)) x.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<Attachment>());
  return *attachment_of(x);
}

// A model may keep many results without a graph, such as logged norms. To bound memory, only the latest keep forms.
void keep_for_a_while(const Tensor& x, Attachment& attachment) {
  constexpr size_t kMost = 8;
  thread_local std::vector<c10::weak_intrusive_ptr<c10::BackendMeta>> latest;
  std::erase_if(latest, [](const auto& weak) { return weak.expired(); });
  if (latest.size() == kMost) {
    if (const auto oldest = latest.front().lock()) static_cast<Attachment&>(*oldest).forms.clear();
    latest.erase(latest.begin());
  }
  attachment.only_for = std::this_thread::get_id();
  latest.emplace_back(x.unsafeGetTensorImpl()->get_backend_meta_intrusive_ptr());
}

const TensorIdentity* multiple_in(const Tensor& x) {
  const Attachment* found = attachment_of(x);
  const bool holds = found && found->multiple && found->version_as_multiple == x._version() &&
                     found->multiple->requires_grad == x.requires_grad();
  return holds ? &*found->multiple : nullptr;
}

}  // namespace

bool is_aligned(const Form& form, const Tensor& total) {
  if (!form.total || form.offset != 0) return false;
  const auto without_leading_ones = [](c10::SymIntArrayRef sizes) {
    while (!sizes.empty() && equal(sizes[0], 1)) sizes = sizes.slice(1);
    return sizes;
  };
  return std::ssize(form.total->sizes) >= total.dim() &&
         std::ranges::equal(without_leading_ones(form.total->sizes), without_leading_ones(total.sym_sizes()), equal);
}

c10::ArrayRef<Form> forms_of(const Tensor& x) {
  const Attachment* found = attachment_of(x);
  if (!found || !found->mark || !found->mark->still_describes(x)) return {};
  if (found->only_for && found->only_for != std::this_thread::get_id()) return {};
  return found->forms;
}

void remember(const Tensor& x, const std::shared_ptr<Mark>& mark, Forms forms, int depth, bool is_ordinary) {
  Attachment& attachment = attach_to(x);
  mark->describe(x);
  attachment.node = x.grad_fn(), attachment.mark = mark, attachment.forms = std::move(forms), attachment.depth = depth;
  if (is_ordinary && !x.requires_grad()) keep_for_a_while(x, attachment);
}

int depth_of(const Tensor& x) {
  const Attachment* found = attachment_of(x);
  return std::max(found ? found->depth : 0, x.is_view() ? depth_of(Tensor(x._base())) : 0);
}

void remember_multiple(const Tensor& x, TensorIdentity identity) {
  Attachment& attachment = attach_to(x);
  identity.requires_grad = x.requires_grad();
  attachment.multiple = std::move(identity), attachment.version_as_multiple = x._version();
}

TensorIdentity new_identity() { return {next_serial()}; }

TensorIdentity identity_of(const Tensor& x) {
  if (const TensorIdentity* multiple = multiple_in(x)) return *multiple;
  TensorIdentity identity{attach_to(x.is_view() ? Tensor(x._base()) : x).serial, x._version(), x.requires_grad(),
                          x.scalar_type()};
  if (!x.is_view()) return identity;
  identity.place = x.sym_sizes().vec();
  identity.place.insert(identity.place.end(), x.sym_strides().begin(), x.sym_strides().end());
  identity.place.push_back(x.sym_storage_offset());
  // Equal views may still differ in autograd: by a custom Function's grad_fn, by no_grad, or by their tangents.
  if (x.grad_fn() ? !x.grad_fn()->name().ends_with("Backward0") : x.requires_grad())
    identity.serial = attach_to(x).serial;
  if (has_tangent(x)) {
    const TensorIdentity of_tangent = identity_of(x._fw_grad(kLevel));
    identity.place.emplace_back(static_cast<int64_t>(of_tangent.factor ? attach_to(x).serial : of_tangent.serial));
    identity.place.insert(identity.place.end(), of_tangent.place.begin(), of_tangent.place.end());
  }
  return identity;
}

bool same_value(const Tensor& a, const Tensor& b) {
  if (a.is_same(b)) return true;
  const bool may_be =
      (a.is_view() && b.is_view() && a._base().is_same(b._base())) || (multiple_in(a) && multiple_in(b));
  return may_be && identity_of(a) == identity_of(b);
}

}  // namespace gradops::ops::stabilize
