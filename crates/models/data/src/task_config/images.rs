//! Reads `preprocessor_config.json`. What its fields mean depends on the class of the image
//! processor.

use schwann_checkpoint::file_names::PREPROCESSOR_CONFIG;
use schwann_checkpoint::{Config, ModelFiles, Result};
use serde_json::Value;

use super::{Filter, Images, Resize};

/// Far above the size of any model's images.
const MAX_EDGE: usize = 1 << 12;

#[derive(Clone, Copy, PartialEq)]
enum Processor {
    /// Squashes an image to a square.
    ViT,
    /// Resizes the short edge to `size / crop_pct`, and crops to `size`. ResNets use it too.
    ConvNext,
    /// Resizes the short edge, and crops to a size of its own.
    Clip,
}

const PROCESSORS: [(&str, Processor); 4] = [
    ("Bit", Processor::Clip),
    ("CLIP", Processor::Clip),
    ("ConvNext", Processor::ConvNext),
    ("ViT", Processor::ViT),
];

pub fn read(files: &ModelFiles, config: &Config) -> Result<Images> {
    let settings = files.config(PREPROCESSOR_CONFIG)?;
    let processor = processor(&settings, config)?;
    settings.refuse("do_pad")?;
    if !settings.or("do_resize", true)? {
        return Err(settings.invalid("do_resize", "true, so that all images get one size"));
    }
    let default_filter: i64 = if processor == Processor::ViT { 2 } else { 3 };
    let filter = match settings.or("resample", default_filter)? {
        2 => Filter::Bilinear,
        3 => Filter::Bicubic,
        _ => return Err(settings.invalid("resample", "2 (bilinear) or 3 (bicubic)")),
    };
    let (resize, size) = geometry(&settings, processor)?;

    let rescale = if settings.or("do_rescale", true)? {
        settings.or("rescale_factor", 1.0 / 255.0)?
    } else {
        1.0_f64
    };
    let mut mean = [0.0; 3];
    let mut std = [1.0; 3];
    if settings.or("do_normalize", true)? {
        mean = by_channel(&settings, "image_mean", processor)?;
        std = by_channel(&settings, "image_std", processor)?;
    }
    let scale = std.map(|std| (rescale / f64::from(std)) as f32);
    let offset = [0, 1, 2].map(|channel| -mean[channel] / std[channel]);
    if !scale.iter().chain(&offset).all(|number| number.is_finite()) {
        return Err(settings.invalid("image_std", "numbers that can be divided by"));
    }
    Ok(Images {
        resize,
        filter,
        size,
        scale,
        offset,
    })
}

fn processor(settings: &Config, config: &Config) -> Result<Processor> {
    let key = settings.either("feature_extractor_type", "image_processor_type");
    let Some(class) = settings.optional::<&str>(key)? else {
        let by_family = config.choice(
            "model_type",
            "",
            &[("resnet", Processor::ConvNext), ("vit", Processor::ViT)],
        );
        return by_family.map_err(|_| {
            settings.invalid(key, "the class of the processor, such as ViTImageProcessor")
        });
    };
    let name = ["ImageProcessor", "FeatureExtractor"]
        .iter()
        .find_map(|kind| Some(class.split_once(kind)?.0));
    let found = PROCESSORS
        .iter()
        .find(|&&(known, _)| Some(known) == name)
        .map(|&(_, processor)| processor);
    found.ok_or_else(|| settings.not_among(key, PROCESSORS.map(|(name, _)| name)))
}

/// The size before cropping, and the height and width after it.
fn geometry(settings: &Config, processor: Processor) -> Result<(Resize, [usize; 2])> {
    /// From this size on, ConvNeXt was trained on whole images.
    const UNCROPPED: usize = 384;
    let default = if processor == Processor::ConvNext {
        UNCROPPED
    } else {
        224
    };
    let (resize, crop) = match (
        processor,
        size(settings, "size", default, processor == Processor::ViT)?,
    ) {
        (Processor::ConvNext, Resize::ShortEdge(edge @ UNCROPPED..)) => {
            (Resize::Exactly([edge; 2]), None)
        }
        (Processor::ConvNext, Resize::ShortEdge(edge)) => {
            let crop_pct = settings.or("crop_pct", 0.875_f64)?;
            if !(0.1..=1.0).contains(&crop_pct) {
                return Err(settings.invalid("crop_pct", "from 0.1 to 1"));
            }
            (
                Resize::ShortEdge((edge as f64 / crop_pct) as usize),
                Some(Resize::Exactly([edge; 2])),
            )
        }
        (_, resize) => {
            let crops = settings.or("do_center_crop", processor == Processor::Clip)?;
            (
                resize,
                crops
                    .then(|| size(settings, "crop_size", default, true))
                    .transpose()?,
            )
        }
    };
    let least = match resize {
        Resize::Exactly(size) => size,
        Resize::ShortEdge(edge) => [edge; 2],
    };
    match crop.unwrap_or(resize) {
        Resize::Exactly(size) if size[0] <= least[0] && size[1] <= least[1] => Ok((resize, size)),
        _ => Err(settings.invalid(
            "crop_size",
            "a height and a width within `size`, with `do_center_crop`",
        )),
    }
}

/// The size at `key`. A bare number is the side of a square if `is_square` is set, and otherwise
/// the short edge.
fn size(settings: &Config, key: &str, default: usize, is_square: bool) -> Result<Resize> {
    let edge = |settings: &Config, key: &str| match settings.required(key)? {
        edge @ ..=MAX_EDGE => Ok(edge),
        _ => Err(settings.invalid(key, format!("at most {MAX_EDGE}"))),
    };
    let bare = |edge| {
        if is_square {
            Resize::Exactly([edge; 2])
        } else {
            Resize::ShortEdge(edge)
        }
    };
    match settings.value(key) {
        None => Ok(bare(default)),
        Some(Value::Object(_)) => {
            let edges = settings.object(key)?;
            let size = match edges.value("shortest_edge") {
                Some(_) => Resize::ShortEdge(edge(&edges, "shortest_edge")?),
                None => Resize::Exactly([edge(&edges, "height")?, edge(&edges, "width")?]),
            };
            edges.refuse_unread(&[]).map(|()| size)
        }
        Some(_) => edge(settings, key).map(bare),
    }
}

fn by_channel(settings: &Config, key: &str, processor: Processor) -> Result<[f32; 3]> {
    let numbers = if processor == Processor::Clip {
        settings.required(key)?
    } else {
        settings.or(key, vec![0.5])?
    };
    match numbers[..] {
        [all] => Ok([all; 3]),
        [red, green, blue] => Ok([red, green, blue]),
        _ => Err(settings.invalid(key, "a number for each of three channels")),
    }
}
