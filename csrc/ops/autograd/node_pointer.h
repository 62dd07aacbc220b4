// How torch holds an autograd node, which differs between its releases.
#pragma once

#include <torch/csrc/autograd/function.h>

namespace gradops::ops::inline autograd {

// Nodes were held by shared_ptr, with a deleter that frees a deep graph in a loop. Since 2.13 they count their own
// references, and have that loop inside.
template <class Node> constexpr bool kCountsReferences = std::is_base_of_v<c10::intrusive_ptr_target, Node>;

template <class Node>
using NodePointer = std::conditional_t<kCountsReferences<Node>, c10::intrusive_ptr<Node>, std::shared_ptr<Node>>;

template <class Node, class... Args> NodePointer<Node> make_node(Args&&... args) {
  if constexpr (kCountsReferences<Node>) {
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
  } else {
    return std::shared_ptr<Node>(new Node(std::forward<Args>(args)...), [](auto* node) { deleteNode(node); });
  }
}

}  // namespace gradops::ops::inline autograd
