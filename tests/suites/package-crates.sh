# shellcheck shell=bash disable=SC2154
# A part of the package suite: the crates, as crates.io, docs.rs and their users get them.

# Cargo takes archives and checkouts never to change, so in an old folder it would build nothing.
fresh() { CARGO_TARGET_DIR=$work/target CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false "$@"; }

echo "the crates"
manifests=$(cargo metadata --locked --no-deps --format-version 1 | jq '[.packages[] | select(.publish != [])]')
mapfile -t crates < <(jq -r '.[].name' <<<"$manifests")
fresh cargo package --quiet --locked --allow-dirty --no-verify "${crates[@]/#/--package=}"
mkdir -p "$work/crates/.cargo"
echo '[patch.crates-io]' >"$work/crates/.cargo/config.toml"
for crate in "${crates[@]}"; do
	tar -xf "$work/target/package/$crate-$version.crate" -C "$work/crates"
	for licence in LICENSE-*; do cmp "$licence" "$work/crates/$crate-$version/$licence"; done
	echo "$crate.path = \"$crate-$version\"" >>"$work/crates/.cargo/config.toml"
done
ls "$work"/crates/winverbs{,-cli}-"$version"/README.md
is_full || return 0

# Each is built from its archive and from those of the crates that it needs.
fresh cargo publish --quiet --locked --allow-dirty --workspace --dry-run

echo "a new crate that depends on the packaged library"
readonly library=$work/crates/winverbs-$version new=$work/crates/new
cargo new --quiet --vcs none "$new"
echo "winverbs = { version = \"$version\", features = [\"tokio\"] }" >>"$new/Cargo.toml"
# shellcheck disable=SC2016
sed -n '/^```rust$/,/^```$/{/^```/!p}' "$library/README.md" >"$new/src/main.rs"
install -D -t "$new/examples" "$library/examples/hello.rs"
fresh env -C "$new" cargo run --quiet | grep -x 'hello over RDMA'
fresh env -C "$new" cargo run --quiet --example hello | grep -i 'hello over rdma'

echo "the documentation, built as docs.rs builds it"
while read -r crate target features arguments; do
	cargo=(cargo)
	[[ $target != *-windows-* ]] || cargo=("$checkout/tests/tools/windows-target" cargo)
	# shellcheck disable=SC2086
	fresh env -C "$work/crates/$crate-$version" DOCS_RS=1 RUSTC_BOOTSTRAP=1 \
		"${cargo[@]}" rustdoc --quiet --lib --features "$features" -- --cfg docsrs -D warnings $arguments </dev/null
done < <(jq -r '.[] | select(any(.targets[]; .doc)) | .metadata.docs.rs as $docs
	| "\(.name) \(($docs.targets // ["any"])[]) ,\($docs.features // [] | join(",")) \($docs."rustdoc-args" // [] | join(" "))"' <<<"$manifests")
for folder in doc x86_64-pc-windows-msvc/doc; do
	grep -q 'crate feature <code>tokio</code>' "$work/target/$folder/winverbs/stream/struct.Stream.html" ||
		fail "$folder does not show what the feature tokio adds"
done

echo "cargo install, of the last commit"
fresh env -C "$work" cargo install --quiet --locked --git "file://$checkout" --rev "$(git rev-parse HEAD)" --root "$work" winverbs-cli
chmod -R a+rX "$work/bin"
works as_user "$work/bin/winverbs"
