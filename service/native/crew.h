// Threads that share the parts of a task with the one that asks. They sleep between tasks, and never touch Python.
#pragma once

#include <cstddef>
#include <functional>

namespace serrate {

// Calls `work` for each number below `parts`, on at most `threads` threads, and throws the first exception of any.
// Several threads may ask at once. One that gets no help does all the parts itself.
void share_out(size_t parts, size_t threads, const std::function<void(size_t)>& work);

}  // namespace serrate
