/* The card's one queue of work, which every stream stands for. A thread of its own runs it, so the
 * host gets ahead as it does of a GPU. */
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tests/emulator/machine.hpp"

namespace emulator {

/* May throw a fault, which is printed, and after which nothing more runs. */
using task = std::function<void()>;

/* Both record instead while a capture is open. */
void enqueue(task work);
void enqueue(launch shape);

/* Tasks count from 1, in the order that they were queued. */
uint64_t tasks_queued();
bool has_ended(uint64_t task_number);
void await_queue();
bool has_faulted();

void begin_capture();
bool is_capturing();
task end_capture();

} // namespace emulator
