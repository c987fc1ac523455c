#include "crew.h"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace serrate {
namespace {

class Task {
public:
    Task(size_t parts, const std::function<void(size_t)>& work) : parts_(parts), work_(work) {}

    // A helper may come after the task has ended. It then finds no part, and does not touch `work_`.
    void take_parts() {
        for (size_t part; (part = next_++) < parts_;) {
            std::exception_ptr error;
            try {
                work_(part);
            } catch (...) {
                error = std::current_exception();
            }
            const std::lock_guard held(lock_);
            if (!error_) error_ = error;
            if (++done_ == parts_) ended_.notify_one();
        }
    }

    void wait() {
        std::unique_lock held(lock_);
        ended_.wait(held, [&] { return done_ == parts_; });
        if (error_) std::rethrow_exception(error_);
    }

private:
    const size_t parts_;
    const std::function<void(size_t)>& work_;
    std::atomic<size_t> next_{0};
    std::mutex lock_;
    std::condition_variable ended_;
    size_t done_ = 0;
    std::exception_ptr error_;
};

class Crew {
public:
    void invite(const std::shared_ptr<Task>& task, size_t helpers) {
        {
            const std::lock_guard held(lock_);
            try {
                for (; size_ < helpers; size_++) std::thread(&Crew::serve, this).detach();
            } catch (const std::system_error&) {  // the container allows no more threads
                helpers = size_;
            }
            invitations_.insert(invitations_.end(), helpers, task);
        }
        while (helpers--) invited_.notify_one();
    }

private:
    void serve() {
#ifdef __linux__
        pthread_setname_np(pthread_self(), "serrate-crew");
#endif
        for (;;) {
            std::unique_lock held(lock_);
            invited_.wait(held, [&] { return !invitations_.empty(); });
            const std::shared_ptr<Task> task = std::move(invitations_.front());
            invitations_.pop_front();
            held.unlock();
            task->take_parts();
        }
    }

    std::mutex lock_;
    std::condition_variable invited_;
    std::deque<std::shared_ptr<Task>> invitations_;
    size_t size_ = 0;
};

// It is never destroyed, since its threads never end. A forked child has none of them, so it gets a crew of its own.
Crew& crew() {
    static Crew* own = (pthread_atfork(nullptr, nullptr, [] { own = new Crew; }), new Crew);
    return *own;
}

}  // namespace

void share_out(size_t parts, size_t threads, const std::function<void(size_t)>& work) {
    const auto task = std::make_shared<Task>(parts, work);
    if (threads > 1) crew().invite(task, threads - 1);
    task->take_parts();
    task->wait();
}

}  // namespace serrate
