#!/usr/bin/env bash
# Puts the PDFs that corpus.txt lists into a folder, from Debian 12's packages. It needs no root and installs nothing.
# With --wide, those go into its subfolder manuals, and the PDFs of corpus-wide.txt into others.
set -euo pipefail

fail() { echo "$1" >&2; exit 1; }

wide=false out=data/manuals
if [[ ${1:-} == --wide ]]; then
    wide=true out=data/wide
    shift
fi
[[ $# -le 1 && ${1:-} != -* ]] || fail "Usage: $0 [--wide] [folder, by default data/manuals or data/wide]"
command -v apt-get >/dev/null || fail "This needs apt-get: run it on Debian 12, or in a debian:12 container."
out=${1:-$out}
mkdir -p "$out"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/pdfs"

rows() { awk -v folder="$2" '/^[a-z]/ { print $1, $2, folder $3 }' "$(dirname "$0")/$1"; }
if $wide; then rows corpus.txt manuals/ && rows corpus-wide.txt ""; else rows corpus.txt ""; fi | sort >"$work/list"
for package in $(cut -d' ' -f1 "$work/list" | uniq); do
    echo "$package"
    (cd "$work" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$package") ||
        fail "Cannot download $package: run apt-get update, with Debian 12's sources."
    dpkg-deb -x "$work/$package"_*.deb "$work/tree"
    find "$work/tree" -type f -name '*.pdf.gz' -exec gunzip -f {} +
    while read -r _ pattern name; do
        mapfile -t files < <(find "$work/tree" -type f -path "*/$pattern.pdf" -name "${pattern##*/}.pdf")
        ((${#files[@]})) || fail "$package has no $pattern.pdf: use Debian 12's version, or edit its line."
        for file in "${files[@]}"; do
            stem=$(basename "$file" .pdf)
            copy="$work/pdfs/${name/\*/$stem}.pdf"
            [[ ! -e $copy ]] || fail "Two files would be named ${copy##*/}: edit their lines."
            install -D -m 644 "$file" "$copy"
        done
    done < <(grep "^$package " "$work/list")
    rm -rf "$work/tree" "$work"/*.deb
done

while read -r name; do
    [[ -e $out/$name ]] || install -D -m 644 "$work/pdfs/$name" "$out/$name"
done < <(find "$work/pdfs" -type f -printf '%P\n')
echo "$out has $(find "$out" -name '*.pdf' | wc -l) PDFs"
