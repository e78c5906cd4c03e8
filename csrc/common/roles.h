// Telling image, question and answer apart in a decoder's token ids.
//
// The image is the placeholder ids. The question is the text that `question_mask` marks, else the text without labels
// before the last answer, else, where the labels cover the prompt too, the text outside the chat template's assistant
// turns. A team takes one sample, and each of its threads a stretch of that. They first find the sample's Landmarks,
// from which each position's role follows.
#pragma once

#include "common/gaussian.h"

namespace cib {

// What the host must know of a sample to tell a batch that cannot be read. The bits are those of decoder/_roles.py.
enum Findings : int { kNumberedMask = 1, kLabelsOnPrompt = 2, kHasAssistantTurn = 4 };

class SampleRoles {
 public:
  CIB_INLINE SampleRoles(const TokenRoles& args, int64_t sample)
      : a_(args), sample_(sample), begin_(start(sample)), end_(most(begin_, start(sample + 1))) {}

  template <class Team>
  CIB_INLINE void write(Team& team) const {
    if (sample_ + 1 == samples()) {  // what follows the last packed sample is padding
      for (int64_t p = end_ + team.index(); p < a_.ids.width; p += team.size()) store(p, false, false);
    }
    if (begin_ == end_) return report(team, 0);
    const Landmarks at = survey(team);
    const bool has_turn = at[kAsked] != kNone, by_labels = a_.labels.present() && !a_.question_mask.present();
    const bool on_prompt = by_labels && labels_cover_prompt(team, at);
    const bool by_template = has_turn && (on_prompt || !(by_labels || a_.question_mask.present()));
    // Collators may leave a packed row's padding unmasked: it is a "sample" of one repeated token, with no label.
    const bool is_sample = !a_.cu_seqlens.present() || at[kVaried] != kNone;

    // Twice the place where the current turn began, plus 1 if it is a question.
    int64_t turn = -1;
    if (by_template) {
      each_own(team, [&](int64_t p) { turn = most(turn, turn_starting_at(p)); });
      turn = team.max_before(turn);
    }
    each_own(team, [&](int64_t p) {
      if (by_template) turn = most(turn, turn_starting_at(p));
      const bool asks = a_.question_mask.present() ? integer(a_.question_mask, 0, p) != 0
                        : by_template              ? turn % 2 != 0
                        : !by_labels               ? true
                                     : !on_prompt && !labelled(p) && (at[kLabel] == kNone || p < -at[kMinusLastLabel]);
      const Kind kind = is_sample ? kind_of(p) : kNeither;
      store(p, kind == kImage, kind == kWord && asks);
    });
    const bool numbered = !a_.cu_seqlens.present() && at[kNumbered] != kNone;
    report(team, kNumberedMask * numbered | kLabelsOnPrompt * on_prompt | kHasAssistantTurn * has_turn);
  }

 private:
  enum Kind { kNeither, kImage, kWord };
  // Each is the first position of its kind, or kNone.
  enum { kLabel, kMinusLastLabel, kFirstWord, kLabelledWord, kIntoImage, kAsked, kVaried, kNumbered, kLandmarks };
  using Landmarks = Array<int64_t, kLandmarks>;
  static constexpr int64_t kNone = INT64_MAX, kIgnored = -100;

  template <class Team>
  CIB_INLINE Landmarks survey(Team& team) const {
    Landmarks at{{kNone, kNone, kNone, kNone, kNone, kNone, kNone, kNone}};
    const auto note = [](int64_t& first, bool holds, int64_t p) { first = holds ? least(first, p) : first; };
    const int64_t first_id = begin_ < end_ ? id(begin_) : 0;
    each_own(team, [&](int64_t p) {
      const Kind kind = kind_of(p);
      const bool has_label = labelled(p), supervised = has_label && is_real(a_.attention_mask, 0, p);
      note(at[kLabel], supervised, p);
      note(at[kMinusLastLabel], supervised, -p);
      note(at[kFirstWord], kind == kWord, p);
      note(at[kLabelledWord], supervised && kind == kWord, p);
      note(at[kIntoImage], supervised && kind == kImage, -1);
      note(at[kIntoImage], supervised && p + 1 < end_ && kind_of(p + 1) == kImage, p);
      note(at[kAsked], matches(p, answer_pattern(), a_.to_answer), p);
      note(at[kVaried], has_label || id(p) != first_id, p);
      note(at[kNumbered], integer(a_.attention_mask, 0, p) > 1, p);
    });
    return team.minima(at);
  }

  // Whether the sample has labels, and at least two words before the first.
  template <class Team>
  CIB_INLINE bool spares_a_question(Team& team, const Landmarks& at) const {
    Array<int64_t, 1> second_word{{kNone}};
    each_own(team, [&](int64_t p) {
      if (second_word[0] == kNone && p > at[kFirstWord] && kind_of(p) == kWord) second_word[0] = p;
    });
    return team.minima(second_word)[0] < at[kLabel] && at[kLabel] != kNone;
  }

  template <class Team>
  CIB_INLINE bool labels_cover_prompt(Team& team, const Landmarks& at) const {
    if (at[kLabel] == kNone) return false;
    // No answer holds an image, runs straight into one, or begins before the first assistant turn.
    if (at[kFirstWord] >= at[kLabel] || at[kIntoImage] < -at[kMinusLastLabel]) return true;
    if (at[kAsked] != kNone && at[kLabelledWord] < at[kAsked]) return true;
    if (spares_a_question(team, at)) return false;
    // One spared word is a start token. Beside samples that have more, it is a sample without a question.
    for (int64_t sample = 0; sample < samples(); ++sample) {
      const SampleRoles other(a_, sample);
      if (other.begin_ < other.end_ && other.spares_a_question(team, other.survey(team))) return false;
    }
    return true;
  }

  CIB_INLINE int64_t turn_starting_at(int64_t p) const {
    if (matches(p - a_.closing, answer_pattern() + a_.to_answer, a_.to_question)) return 2 * p + 1;
    return matches(p - a_.to_answer, answer_pattern(), a_.to_answer) ? 2 * p : -1;
  }

  CIB_INLINE bool matches(int64_t p, const int64_t* pattern, int64_t length) const {
    if (length == 0 || p < begin_ || p + length > end_) return false;
    for (int64_t k = 0; k < length; ++k) {
      if (id(p + k) != pattern[k]) return false;
    }
    return true;
  }

  CIB_INLINE Kind kind_of(int64_t p) const {
    if (!is_real(a_.attention_mask, 0, p)) return kNeither;
    const int64_t token = id(p);
    for (int64_t k = 0; k < a_.visual_ids + a_.other_ids; ++k) {
      if (token == elements<int64_t>(a_.known)[k]) return k < a_.visual_ids ? kImage : kNeither;
    }
    return kWord;
  }

  CIB_INLINE bool labelled(int64_t p) const {
    return p - a_.shifted >= begin_ && integer(a_.labels, 0, p - a_.shifted, kIgnored) != kIgnored;
  }

  template <class Team, class F>
  CIB_INLINE void each_own(const Team& team, F f) const {
    const int64_t stretch = ceil_div(end_ - begin_, team.size()), first = begin_ + team.index() * stretch;
    for (int64_t p = first; p < least(first + stretch, end_); ++p) f(p);
  }

  // Whatever cu_seqlens holds, every sample lies inside the batch. The token kernels report a malformed one.
  CIB_INLINE int64_t start(int64_t sample) const {
    if (!a_.cu_seqlens.present() || sample == 0) return sample * (a_.ids.width / samples());
    return least(most(integer(a_.cu_seqlens, 0, sample), int64_t{0}), a_.ids.width);
  }

  template <class Team>
  CIB_INLINE void report(const Team& team, int findings) const {
    if (team.index() == 0) elements<int8_t>(a_.findings)[sample_] = static_cast<int8_t>(findings);
  }

  CIB_INLINE void store(int64_t p, bool visual, bool question) const {
    elements<bool>(a_.visual)[p] = visual, elements<bool>(a_.question)[p] = question;
  }

  CIB_INLINE int64_t id(int64_t p) const { return integer(a_.ids, 0, p); }
  CIB_INLINE int64_t samples() const { return a_.findings.width; }
  CIB_INLINE const int64_t* answer_pattern() const {
    return elements<int64_t>(a_.known) + a_.visual_ids + a_.other_ids;
  }

  const TokenRoles& a_;
  const int64_t sample_, begin_, end_;
};

}  // namespace cib
