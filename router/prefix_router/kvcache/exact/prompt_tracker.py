"""Keeps an ExactCacheIndex up to date: joins the prompts sent to a replica with the runs that they stored."""

import msgspec

from prefix_router.kvcache.exact.cached_runs import CachedRun, CachedRuns
from prefix_router.kvcache.exact.index import ExactCacheIndex
from prefix_router.kvcache.exact.prompt_records import EvictedTurn, PromptRecord, PromptRecords
from prefix_router.kvcache.exact.prompt_tail import PromptTail
from prefix_router.kvcache.exact.updates import SequenceUpdate, TableUpdate
from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.protocol.lru_cache import LruCache
from prefix_router.protocol.session_id import SESSION_ID_PREFIX, PromptSummary, parse_session_id

MAX_SEQUENCES = 1024
OUTPUT_REUSE_LEARNING_RATE = 0.2
MIN_REPORTED_BYTES = 4096  # A prompt that adds so much is expected to cause an event.


class TrackedPrompt(msgspec.Struct, eq=False, gc=False):
    session_id: str
    hashes: list[int]
    record: PromptRecord
    # The record that it shared most with when it was sent, the bytes shared, and their last hash.
    match: PromptRecord | None = None
    match_size: int = 0
    match_hash: int = 0
    unshared_bytes: int | None = None  # Of the match's tail.
    evicted_turn: EvictedTurn | None = None
    is_finished: bool = False
    is_cancelled: bool = False  # The engine computed an unknown part of it.


class PromptTracker:
    def __init__(self) -> None:
        self.index = ExactCacheIndex()
        self.unreported_count = 0  # Consecutive prompts that should have caused an event, and did not.
        self._prompts: dict[str, list[TrackedPrompt]] = {}  # By session ID, which a client may repeat.
        self._remote_prompts: LruCache[str, TrackedPrompt] = LruCache(MAX_SEQUENCES)
        self._sequences: LruCache[int, TrackedPrompt] = LruCache(MAX_SEQUENCES)

    def start_prompt(self, session_id: str, blocks: BlockHashes) -> TrackedPrompt:
        """Follow it with `finish_prompt`, and then with `expire_prompt` once its events have had time."""
        records = self.index.records
        match, size, hash_count = records.find_longest_match(blocks)
        match_hash = blocks.hash_prefix(size) if size else 0
        prompt = TrackedPrompt(session_id, blocks.hashes, PromptRecord(blocks.size), match, size, match_hash)
        if (turn := records.find_evicted_turn(blocks, hash_count)) and turn.size > size:
            prompt.evicted_turn = turn
        if self.index.windows:
            prompt.record.tail = PromptTail(blocks, self.index.block_tokens)
            if match and match.tail and size < match.size:
                prompt.unshared_bytes = match.tail.count_unshared_bytes(blocks)
        records.claim_hashes(prompt.record, blocks.hashes)
        self._prompts.setdefault(session_id, []).append(prompt)
        return prompt

    def finish_prompt(self, prompt: TrackedPrompt, was_computed: bool, prompt_tokens: int) -> None:
        """`prompt_tokens` is 0 if the response had no usage."""
        prompt.is_finished, prompt.record.prompt_tokens = True, prompt_tokens
        if was_computed:
            self._update_pending(prompt.record, is_finished=True)
        else:
            prompt.is_cancelled = True
            self.index.records.remove_record(prompt.record)

    def expire_prompt(self, prompt: TrackedPrompt) -> None:
        prompts, record, match = self._prompts[prompt.session_id], prompt.record, prompt.match
        prompts.remove(prompt)
        if not prompts:
            del self._prompts[prompt.session_id]
        index, record.is_pending = self.index, False
        prompt.hashes, prompt.match = [], None  # `_sequences` may still refer to it.
        if record.run or record not in index.records:
            return
        added_bytes = record.size - prompt.match_size
        if (
            match
            and match in index.records
            and match.prompt_run
            and not match.branches
            and match.size == prompt.match_size < record.size
            and added_bytes < index.get_block_bytes(match)
        ):  # It filled no new block.
            index.records.set_prompt_run(record, match.prompt_run)
            record.run, record.reuses_output = match.prompt_run, match.reuses_output
            record.prompt_end = record.end = match.prompt_end
            return
        index.records.remove_record(record)
        if match and match.run and match.run.is_rooted and prompt.unshared_bytes is not None:
            hit_count = (record.prompt_tokens - 1) // index.block_tokens
            if 0 < hit_count <= match.prompt_end:  # It stored nothing, so all its full blocks hit.
                prompt.match = match
                self._learn_branch(prompt, match.run, hit_count)
        if added_bytes >= MIN_REPORTED_BYTES and prompt.session_id.startswith(SESSION_ID_PREFIX):
            self.unreported_count += 1

    def apply_update(self, update: TableUpdate) -> list[PromptSummary]:
        """Returns the prompts that another router, or this one before a restart, sent."""
        index = self.index
        if update.is_reset:
            index.runs, index.records = CachedRuns(), PromptRecords()
            self._remote_prompts.clear()
            self._sequences.clear()
            for prompts in self._prompts.values():
                for prompt in prompts:
                    prompt.record, prompt.match = PromptRecord(prompt.record.size), None
        index.block_tokens, index.windows = update.block_tokens, update.windows
        index.has_cpu_events = update.has_cpu_events
        for run_update in update.runs:
            index.runs.update_run(run_update)
        summaries = [summary for sequence in update.sequences if (summary := self._apply_sequence(sequence))]
        for run_ids, is_evicted in (update.evicted_run_ids, True), (update.dropped_run_ids, False):
            for run_id in run_ids:
                index.runs.remove_run(run_id)
                index.records.remove_run(run_id, is_evicted)
        return summaries

    def _apply_sequence(self, sequence: SequenceUpdate) -> PromptSummary | None:
        runs, records, summary = self.index.runs, self.index.records, None
        prompt = self._sequences.get(sequence.sequence_id)
        if prompt is None:
            prompt = self._find_prompt(sequence.session_id)
            if prompt is None and (summary := parse_session_id(sequence.session_id)):
                record = PromptRecord(summary.size)
                prompt = TrackedPrompt(sequence.session_id, summary.last_hashes, record, is_finished=True)
                self._remote_prompts.put(sequence.session_id, prompt)
            if prompt is None or prompt.is_cancelled:
                return None
            if prompt.record.run and not sequence.is_prefill:
                return None  # Another of the request's `n` samples.
            if prompt.session_id in self._prompts:
                self.unreported_count = 0
            prompt.record.prompt_end = sequence.prompt_end
            records.set_prompt_run(prompt.record, runs[sequence.prompt_run_id])
            records.claim_hashes(prompt.record, prompt.hashes)
            self._sequences.put(sequence.sequence_id, prompt)
        record = prompt.record
        if run := runs.get(sequence.run_id):
            record.run, record.end = run, sequence.end
        else:
            record.run, record.end = record.prompt_run, record.prompt_end
        if prompt.match and record.run and sequence.branch is not None:
            self._learn_branch(prompt, record.run, sequence.branch)
        if (turn := prompt.evicted_turn) and record.run and record.run.is_rooted and record.end >= turn.depth:
            prompt.evicted_turn = None
            records.record_junction(turn.last_hash, turn.size, record.run, turn.depth)
        self._update_pending(record, prompt.is_finished or sequence.end > sequence.prompt_end)
        return summary

    def _find_prompt(self, session_id: str) -> TrackedPrompt | None:
        """None if several prompts in flight have this ID, since the event could belong to any of them."""
        prompts = self._prompts.get(session_id)
        if prompts is None:
            return self._remote_prompts.get(session_id)
        if len(prompts) > 1:
            prompts = [prompt for prompt in prompts if not (prompt.is_finished and prompt.record.run)]
        return prompts[0] if len(prompts) == 1 else None

    def _learn_branch(self, prompt: TrackedPrompt, run: CachedRun, branch: int) -> None:
        """`prompt` shares `branch` blocks, on the path to `run`, with earlier prompts."""
        index, match, prompt.match = self.index, prompt.match, None
        if not (match and match.run):
            return
        if match.branches or prompt.match_size < match.size:
            # An evicted match shortens the branch. A junction may just have been replaced by a later one.
            if match in index.records or (match.branches and match.run.cached_end):
                index.records.record_junction(prompt.match_hash, prompt.match_size, run, branch)
            tokens = match.prompt_tokens - (branch + 0.5) * index.block_tokens
            # A much larger count means that the branch is where a run had been evicted.
            if (
                prompt.unshared_bytes
                and match.prompt_tokens
                and abs(tokens) < prompt.unshared_bytes + index.block_tokens
            ):
                index.tail_density.record_sample(prompt.unshared_bytes, tokens)
        elif prompt.record.size > match.size and match in index.records:
            prompt.record.reuses_output = match.reuses_output
            # Without usage, the first block of output may really be the prompt's last.
            min_output_count = 1 if match.prompt_tokens else 2
            if match.end - match.prompt_end >= min_output_count:
                is_reused = prompt.record.reuses_output = 2 * branch > match.prompt_end + match.end
                index.output_reuse_rate += OUTPUT_REUSE_LEARNING_RATE * (is_reused - index.output_reuse_rate)

    def _update_pending(self, record: PromptRecord, is_finished: bool) -> None:
        """`is_finished` means that the engine has computed the whole prompt."""
        if record.run and is_finished:
            record.is_pending = False
            if record.prompt_tokens and record.run.is_rooted:
                full_block_count = record.prompt_tokens // self.index.block_tokens
                record.prompt_end = min(record.end, full_block_count)
                record.is_pending = record.end < full_block_count
