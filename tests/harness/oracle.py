"""What the stream should say, worked out by watching a stock scheduler cache its blocks."""

import inspect

from vllm.v1.request import RequestStatus

from .engine import entry, keys_of


class Oracle:
    """Records, in order, each admission's hit and each copy that a pool gains.

    `notes` has (request id, "hit", tokens) and (request id, label, (medium, group, hash)).
    """

    def __init__(self, stock_engine):
        self.notes = []
        self._loaded = {}  # request -> the tokens that its connector supplies
        scheduler = stock_engine.scheduler
        manager = scheduler.kv_cache_manager
        _wrap(manager, "allocate_slots", self._allocate)
        _wrap(manager, "cache_blocks", self._cache_after_load)
        _wrap(manager, "free", self._free)
        for pool in stock_engine.pools:
            _wrap(pool, "cache_full_blocks", self._cache)
            _wrap(pool, "cache_partial_block", self._cache)

    def _allocate(self, run, owner, request, **arguments):
        if request.num_computed_tokens or request.status == RequestStatus.RUNNING:
            return run()
        local = arguments["num_new_computed_tokens"]
        self._loaded[request] = range(local, local + arguments["num_external_computed_tokens"])
        position = len(self.notes)
        blocks = run()
        if blocks is not None and local:
            self.notes.insert(position, (request.request_id, "hit", local))
        return blocks

    def _cache_after_load(self, run, owner, request, num_computed_tokens):
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            self._loaded[request] = range(self._loaded[request].start, num_computed_tokens)
        return run()

    def _free(self, run, owner, request):
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            self._loaded[request] = range(0)
        return run()

    def _cache(self, run, pool, request, block_size, **arguments):
        blocks = arguments.get("blocks") or [arguments["block"]]
        replaced = arguments.get("replace_existing_hashes")
        before = [set() if replaced else keys_of(pool, block) for block in blocks]
        result = run()
        loaded = self._loaded[request]
        for block, old_keys in zip(blocks, before, strict=True):
            for key in keys_of(pool, block) - old_keys:
                end = (request.block_hashes.index(key[:-4]) + 1) * pool.hash_block_size
                whole = (end - 1) // block_size * block_size in loaded and end - 1 in loaded
                label = "PROMOTED/IN_PLACE" if old_keys else "PROMOTED/LOADED" if whole else "NEW"
                self.notes.append((request.request_id, label, entry(pool, key)))
        return result


def _wrap(owner, name, watch):
    method = getattr(owner, name)
    signature = inspect.signature(method)

    def watched(*args, **kwargs):
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return watch(lambda: method(*args, **kwargs), owner, **call.arguments)

    setattr(owner, name, watched)
