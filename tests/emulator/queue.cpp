#include "tests/emulator/queue.hpp"

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <thread>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/grid.hpp"

namespace emulator {
namespace {

struct queue {
    std::mutex lock;
    std::condition_variable changed;
    std::deque<task> tasks;
    std::atomic<uint64_t> queued = 0, ended = 0;
    std::atomic<bool> faulted = false;
    std::optional<std::vector<task>> capture; /* the host's */
    uint32_t launches = 0, first_running = 1; /* the thread's */

    [[noreturn]] void serve() {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, nullptr);
        for (std::unique_lock held(lock);; changed.notify_all()) {
            changed.wait(held, [&] { return !tasks.empty(); });
            task work = std::move(tasks.front());
            tasks.pop_front();
            held.unlock();
            run(work);
            held.lock();
            ended++;
        }
    }

    void run(const task &work) {
        try {
            if (!faulted) {
                work();
            }
        } catch (const fault &cause) {
            fprintf(stderr, "emulated GPU: %s\n", cause.what());
            faulted = true;
        }
    }
};

/* It is never destroyed, since its thread outlives main(). */
queue &the_queue() {
    static queue *const only = [] {
        auto *made = new queue;
        std::thread(&queue::serve, made).detach();
        return made;
    }();
    return *only;
}

void add(task work) {
    queue &card = the_queue();
    if (card.capture) {
        card.capture->push_back(std::move(work));
        return;
    }
    std::lock_guard held(card.lock);
    card.tasks.push_back(std::move(work));
    card.queued++;
    card.changed.notify_all();
}

} // namespace

/* Only kernels overlap. */
void enqueue(task work) {
    add([work = std::move(work), &card = the_queue()] {
        card.first_running = card.launches + 1;
        work();
        card.first_running = card.launches + 1;
    });
}

void enqueue(launch shape) {
    add([shape = std::move(shape), &card = the_queue()] {
        card.launches++;
        card.first_running = shape.overlaps ? card.first_running : card.launches;
        grid running = {shape, card.launches, card.first_running};
        run_grid(running);
        card.first_running = running.holds_back_successor ? card.launches : card.first_running;
    });
}

uint64_t tasks_queued() {
    return the_queue().queued;
}

bool has_ended(uint64_t task_number) {
    return the_queue().ended >= task_number;
}

void await_queue() {
    queue &card = the_queue();
    std::unique_lock held(card.lock);
    card.changed.wait(held, [&] { return card.ended == card.queued; });
    card.first_running = card.launches + 1;
}

bool has_faulted() {
    return the_queue().faulted;
}

void begin_capture() {
    the_queue().capture.emplace();
}

bool is_capturing() {
    return the_queue().capture.has_value();
}

task end_capture() {
    auto tasks = std::make_shared<std::vector<task>>(*std::exchange(the_queue().capture, {}));
    return [tasks] {
        for (const task &work : *tasks) {
            work();
        }
    };
}

} // namespace emulator
