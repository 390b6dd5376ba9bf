#include "interruption.h"

namespace lateops {
namespace {

// To ask takes Python's lock, for which a busy thread makes others wait 5 ms.
constexpr std::chrono::milliseconds kBetweenQuestions{200};
thread_local Interruption* joined = nullptr;

}  // namespace

Interruption::Joined::Joined(Interruption* interruption) : outer_(joined) { joined = interruption; }

Interruption::Joined::~Joined() { joined = outer_; }

Interruption* Interruption::current() { return joined; }

void Interruption::check() {
  Interruption* const call = current();
  if (!call) return;
  if (std::this_thread::get_id() == call->caller_ && !call->stopped_) {
    const auto now = std::chrono::steady_clock::now();
    const bool has_begun = call->next_question_ != decltype(now){};
    if (now >= call->next_question_) {
      call->next_question_ = now + kBetweenQuestions;
      if (has_begun) call->stopped_ = call->ask_(call->context_);
    }
  }
  if (call->stopped_) throw Interrupted{};
}

}  // namespace lateops
