// Checks the ids, offsets and sigmas of a problem, as _core/contents.py does.
#pragma once

#include "../problem.h"

namespace lateops {

// Whether they are in range. It looks only at the documents that are scored, unless
// `all_documents`. Their longest becomes `p.d.length`, so no plan follows one that is not read.
bool admit_contents(Problem& p, bool all_documents);

}  // namespace lateops
