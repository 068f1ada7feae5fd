// A cluster that has one group of the MLP's channels in every layer.

INLINE float silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

// A warp finishes one fragment of this rank's channels, and hands it to the whole cluster.
INLINE void activate(Shared& shared) {
    float4 gate = {}, up = {};
#pragma unroll
    for (int i = 0; i < RANKS; i++) {
        const GateAndUp terms = shared.gate_up[warp()][i][lane()];
        gate = gate + widen(terms.gate), up = up + widen(terms.up);
    }
    const float2 scale = norm_scale(shared);
    gate = gate * scale, up = up * scale;
    const float4 inner = float4{silu(gate.x), silu(gate.y), silu(gate.z), silu(gate.w)} * up;
    broadcast(&shared.inner[rank() * INNER + warp()][lane()], narrow(inner), shared.activated);
}

INLINE void run_mlp(const Pass& pass, Shared& shared) {
    const int group = cluster() - HEADS, block = group * RANKS + rank();
    Weights<2 * INNER, RANKS * INNER> weights;
    weights.load(pass.mlp_weights, block);
    launch_next(), wait_for_inputs();
    u32 phase = 0;
#pragma unroll 1
    for (int layer = 0; layer < LAYERS; layer++) {
#pragma unroll 1
        for (int tile = 0; tile < pass.tiles(); tile++, phase++) {
            if (threadIdx.x == 0) {
                shared.projected.expect(sizeof(shared.gate_up) + sizeof(shared.rank_squares));
                shared.activated.expect(sizeof(shared.inner));
            }
            Mail& mail = pass.mail[tile];
            const float4 residual = collect<HEADS>(mail.from_attention, layer);
            if (group == 0) post_residual(mail.from_mlp, layer, residual);
            begin_norm(shared, residual, weights.norm(), shared.projected);
            if (warp() < RANKS) {
                float4 sums[2 * INNER];
                weights.first(sums, shared.x);
#pragma unroll
                for (int i = 0; i < INNER; i++) {
                    GateAndUp* target = &shared.gate_up[i][rank()][lane()];
                    send(warp(), target, narrow(sums[i]), narrow(sums[INNER + i]), shared.projected);
                }
            }
            if (warp() < INNER) {
                wait(shared.projected, phase);
                activate(shared);
            }
            wait(shared.activated, phase);
            post_part(mail.from_mlp, group, layer, weights.second(shared.inner));
        }
        if (layer + 1 < LAYERS) {
            let_mail_pass(1800);
            weights.load(pass.mlp_weights, (layer + 1) * GROUPS * RANKS + block);
        }
    }
}
