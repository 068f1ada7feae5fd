// All layers of a small decoder, for one request's window, in one launch. layout.py defines the sizes.
//
// Such a step waits for its dependencies far longer than for its bytes, so this has few. Each of HEADS clusters has one
// head, and GROUPS more share the MLP. Only twice in a layer does one kind need the results of the other, and all other
// exchanges stay within a cluster. While one kind works, the other fetches its next weights and keys.
// A window goes through in tiles of 16 tokens. No token sees a later one, so a tile's attention runs beside the MLP of
// the tile before it.

INLINE void apply_final_norm(const Pass& pass, Shared& shared, int tile) {
    if (threadIdx.x == 0) shared.finished.expect(sizeof(shared.rank_squares));
    const u32 weight = pass.final_norm[own_word()];
    const int place = pass.feature_places[LAYERS - 1];
    const float4 residual = collect<GROUPS>(pass.mail[tile].from_mlp, LAYERS - 1);
    begin_norm(shared, residual, weight, shared.finished);
    wait(shared.finished, 0);
    const float4 hidden = residual * norm_scale(shared) * widen({weight, weight});
    store_tile(pass, pass.hidden, HIDDEN / 2, tile, hidden);
    store_feature(pass, place, tile, hidden);
}

extern "C" __global__ void __cluster_dims__(RANKS, 1, 1) __launch_bounds__(THREADS, 1) decoder(
    const uint4* attention_weights, const uint4* mlp_weights, const u32* final_norm, const i64* feature_places,
    Mail* mail, const u32* embeddings, const float* rotation, const i64* slots, const i64* starts, const i64* cells,
    const i64* ancestors, const i64* page_table, bf16* entries, u32* hidden, u32* features, i64 tokens,
    i64 pages_per_slot, i64 page_shift, i64 cache_cells, i64 feature_count) {
    const Pass pass = {attention_weights, mlp_weights, final_norm, feature_places, mail, embeddings, rotation, slots,
                       starts, cells, ancestors, page_table, entries, hidden, features, tokens, pages_per_slot,
                       page_shift, cache_cells, feature_count};
    Shared& shared = *(Shared*)shared_memory;
    if (threadIdx.x == 0) {
        shared.projected.start(1), shared.activated.start(1), shared.attended.start(1);
        shared.merged.start(1), shared.finished.start(1);
    }
    // A tile fills half of this, and the rest must not be NaN.
    for (u32 i = threadIdx.x; i < sizeof(KeyBlock) / 4; i += THREADS) ((u32*)&shared.window)[i] = 0;
    sync_cluster();
    if (cluster() < HEADS) run_attention(pass, shared);
    else run_mlp(pass, shared);
    if (cluster() < pass.tiles()) apply_final_norm(pass, shared, cluster());
    sync_cluster();  // no block leaves while it is still sending
}
