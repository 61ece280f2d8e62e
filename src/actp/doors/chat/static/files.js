// Reads a chosen file as what an agent can take: a small PNG or JPEG, or text.

const FILE_BYTES = 50e6;
const TEXT_BYTES = 1e6;
const IMAGE_BYTES = 1.2e6; // once converted
const LONGEST_SIDES = [1568, 1024, 640]; // models look no closer than the first
const JPEG_QUALITY = 0.85;
// By their first bytes, since a name or a label may be wrong.
const PNG = /^\x89PNG/;
const IMAGE = /^(\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|.{4}ftyp(hei|hev|mif|msf|avi))/s;

export async function readFile(file) {
  if (file.size > FILE_BYTES) throw new Error(`${file.name} is larger than 50 MB.`);
  const head = String.fromCharCode(...new Uint8Array(await file.slice(0, 16).arrayBuffer()));
  if (IMAGE.test(head)) return { name: file.name, data: await convert(file, PNG.test(head)) };
  return { name: file.name, text: await readText(file) };
}

async function readText(file) {
  const start = new Uint8Array(await file.slice(0, TEXT_BYTES).arrayBuffer());
  let text = "\0";
  try {
    text = new TextDecoder("utf-8", { fatal: true }).decode(start, { stream: file.size > TEXT_BYTES });
  } catch {
    // It is not text.
  }
  if (text.includes("\0")) throw new Error(`${file.name} is neither an image nor UTF-8 text, so the agent could not read it.`);
  if (file.size > TEXT_BYTES) throw new Error(`${file.name} is larger than 1 MB, the limit for a text file.`);
  return text;
}

// Drawing it anew also drops a photo's place and time.
async function convert(file, isPng) {
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) throw new Error(`This browser cannot read the image ${file.name}. Save it as JPEG or PNG, and attach that.`);
  for (const side of LONGEST_SIDES) {
    const canvas = scaled(bitmap, side);
    for (const type of isPng ? ["image/png", "image/jpeg"] : ["image/jpeg"]) {
      const data = canvas.toDataURL(type, JPEG_QUALITY).split(",")[1];
      if (data && data.length * 0.75 <= IMAGE_BYTES) return data;
    }
  }
  throw new Error(`${file.name} is too large, even when scaled down.`);
}

function scaled(bitmap, side) {
  const scale = Math.min(1, side / Math.max(bitmap.width, bitmap.height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.round(bitmap.width * scale));
  canvas.height = Math.max(1, Math.round(bitmap.height * scale));
  const context = canvas.getContext("2d");
  context.fillStyle = "#fff"; // JPEG would turn what is transparent black
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas;
}
