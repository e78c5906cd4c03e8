// The roles of a decoder's tokens (common/roles.h), with a task for each sample.
#include "common/roles.h"

#include "cpu/parallel.h"

namespace cib::CIB_ISA {

void token_roles(const TokenRoles& args, const Context& context) {
  parallel_for(context, args.findings.width, 16.0 * args.ids.width, [&](int64_t sample, int) {
    Alone team;
    SampleRoles(args, sample).write(team);
  });
}

}  // namespace cib::CIB_ISA
