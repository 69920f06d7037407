// What is kept of one host's stdout or stderr: its start, its end, and a checksum of all of it.

import { gapMarker, plain } from "../ui/format.js";

export class Excerpt {
  /** How many bytes of the stream have been read, or are known to be missing. */
  offset = 0;
  /** The master could not give some of the stream. */
  hasGap = false;
  #head = "";
  #tail = "";
  #omittedChars = 0;
  #sums = [1, 1];
  #decoder = new TextDecoder();
  #keptChars;

  /** @param {number} keptChars The most that is kept of the start, and the least of the end. */
  constructor(keptChars) {
    this.#keptChars = keptChars;
  }

  /** Bytes that have been read before are ignored. Returns how many were new.
   * @param {number} offset
   * @param {Uint8Array} bytes */
  add(offset, bytes) {
    const fresh = bytes.subarray(Math.max(this.offset - offset, 0));
    this.offset = Math.max(this.offset, offset + bytes.length);
    let [one, other] = this.#sums;
    for (const byte of fresh) {
      one = Math.imul(one ^ byte, 0x01000193);
      other = Math.imul((other << 13) | (other >>> 19), 0x2545f491) + byte + 1;
    }
    this.#sums = [one, other];
    this.#append(this.#decoder.decode(fresh, { stream: true }));
    return fresh.length;
  }

  /** @param {{offset: number, bytes: number, reason: string}} gap */
  addGap({ offset, bytes, reason }) {
    if (offset + bytes <= this.offset) return;
    this.offset = offset + bytes;
    this.hasGap = true;
    this.#append(gapMarker({ bytes, reason }));
  }

  /** Equal for two streams that had the same bytes. */
  get fingerprint() {
    return `${this.offset} ${this.#sums}`;
  }

  /** `omittedChars` were between `head` and `tail`. */
  get text() {
    return { head: plain(this.#head), omittedChars: this.#omittedChars, tail: plain(this.#tail) };
  }

  /** The end is trimmed only now and then, so that most new lines leave the shown text in place.
   * @param {string} text */
  #append(text) {
    const room = this.#keptChars - this.#head.length;
    this.#head += text.slice(0, room);
    this.#tail += text.slice(room);
    if (this.#tail.length <= 2 * this.#keptChars) return;
    this.#omittedChars += this.#tail.length - this.#keptChars;
    // A slice would keep the whole of a long string in memory.
    this.#tail = structuredClone(this.#tail.slice(-this.#keptChars));
  }
}
