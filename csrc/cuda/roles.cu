// The roles of a decoder's tokens (common/roles.h), in one launch with a block for each sample.
#include "common/roles.h"
#include "cuda/block.h"
#include "cuda/launch.h"

namespace cib::cuda {
namespace {

constexpr int kRoleThreads = 512;

__global__ void __launch_bounds__(kRoleThreads) find_roles(const __grid_constant__ TokenRoles a) {
  SampleRoles(a, blockIdx.x).write(shared_memory<Team>());
}

}  // namespace

void token_roles(const TokenRoles& a, const Context& context) {
  // Packed samples vary in length, and most of their places may be empty.
  const int64_t longest = a.ids.width / (a.cu_seqlens.present() ? 1 : std::max<int64_t>(a.findings.width, 1));
  const int threads = static_cast<int>(std::clamp<int64_t>(ceil_div(longest, 2 * kWarp) * kWarp, kWarp, kRoleThreads));
  Launcher(context).launch(find_roles, {a.findings.width, threads, sizeof(Team)}, a);
}

}  // namespace cib::cuda
